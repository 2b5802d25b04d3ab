"""A mock of an OpenAI-compatible server, on loopback."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def by_length(material):
    if "responses" in material:
        return json.dumps({"scores": [len(each) % 11 for each in material["responses"]]})
    return f'Fine.\n{{"score": {len(material["response"]) % 11}}}'


class MockJudge(ThreadingHTTPServer):
    """It answers 429 beyond `at_once` calls. `fault(number)` may give a status and headers for a call."""

    request_queue_size = 1024

    def __init__(self, at_once, seconds, fault, answer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.at_once, self.seconds, self.fault, self.answer = at_once, seconds, fault, answer
        self.lock, self.inside, self.most_inside, self.refused, self.calls = threading.Lock(), 0, 0, 0, []

    @property
    def args(self):
        return {"url": self.url, "model": "mock", "rubric": "Be right."}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        judge, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with judge.lock:
            judge.calls.append(
                {
                    "body": body,
                    "key": self.headers["Authorization"],
                    "at": time.monotonic(),
                    "path": self.path,
                }
            )
            judge.inside += 1
            judge.most_inside = max(judge.most_inside, judge.inside)
            is_refused = judge.inside > judge.at_once
            judge.refused += is_refused
            fault = (429, {}) if is_refused else judge.fault(len(judge.calls))
        time.sleep(judge.seconds)
        with judge.lock:
            judge.inside -= 1
        status, headers = fault or (200, {})
        content = body["messages"][1]["content"]
        material = json.loads(content if isinstance(content, str) else content[0]["text"])
        message = {"content": judge.answer(material)}
        reply = json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]}).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(reply)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *arguments):
        pass


@contextmanager
def mock_judge(at_once=10_000, seconds=0.0, fault=lambda number: None, answer=by_length):
    with MockJudge(at_once, seconds, fault, answer) as judge:
        threading.Thread(target=judge.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield judge
        finally:
            judge.shutdown()
