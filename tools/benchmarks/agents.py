"""The agents' endpoint against an engine that answers at once: many episodes, and the cost of a call."""

import argparse
import asyncio
import http.client
import json
import random
import tempfile
import time
from collections import Counter
from contextlib import closing
from statistics import fmean, median
from urllib.parse import urlsplit

from megarl.agents.endpoint import Endpoint
from megarl.agents.runner import AgentRunner, Agents
from megarl.agents.server import EndpointServer
from megarl.agents.session import Session
from megarl.chat.template import Chat
from megarl.cli.dry_run import CannedEngine
from megarl.concurrency import run_to_end
from megarl.config.agent import AgentConfig
from megarl.data.order import Prompt
from megarl.data.rows import Example
from megarl.engines.protocol import Sampling
from megarl.models.pretrained import Pretrained
from megarl.rollout.episode import Episode
from megarl.rollout.runner import EpisodeSettings
from megarl.trainer.inputs import grammars_of
from tools.benchmarks.waiting_agent import CALLS

MAX_CONTEXT = 1 << 20
WORDS = ["the", "tool", "found", "seven", "files", "in", "a", "folder", "and", "wrote", "their", "names"]
EXAMPLE = Example({}, [], "benchmark")


def words(count: int) -> str:
    return " ".join(random.choices(WORDS, k=count))


def play_many(episodes: int, engine: CannedEngine, chat: Chat, settings: EpisodeSettings) -> None:
    """Runs many episodes, each in a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        config = AgentConfig(
            "tools.benchmarks.waiting_agent:agent", args={"folder": folder, "others": episodes}
        )
        with closing(Agents(config, MAX_CONTEXT)) as agents:
            runner = AgentRunner(engine, chat, settings, agents, has_reward=False)

            async def play() -> list[Episode]:
                return await asyncio.gather(*(runner.run(Prompt(n, EXAMPLE, n), 0) for n in range(episodes)))

            began = time.perf_counter()
            played = run_to_end(play())
    outcomes = Counter(each.dropped or ("whole" if len(each.turns) == CALLS else "short") for each in played)
    seconds = time.perf_counter() - began
    print(f"{episodes:,} episodes of {CALLS} calls, all open at once: {dict(outcomes)} in {seconds:.1f} s")


def converse(endpoint: Endpoint, tokens: int) -> list[tuple[int, float]]:
    """Each call's prompt tokens, and its seconds from the request's first byte to the reply's last."""
    connection = http.client.HTTPConnection(urlsplit(endpoint.base_url).netloc)
    headers = {"Authorization": f"Bearer {endpoint.api_key}"}
    messages = []
    calls: list[tuple[int, float]] = []
    while not calls or calls[-1][0] < tokens:
        messages.append({"role": "user", "content": words(140)})
        body = json.dumps({"messages": messages}).encode()
        began = time.perf_counter()
        connection.request("POST", "/v1/chat/completions", body, headers)
        text = connection.getresponse().read()
        seconds, reply = time.perf_counter() - began, json.loads(text)
        calls.append((reply["usage"]["prompt_tokens"], seconds))
        messages.append(reply["choices"][0]["message"])
    return calls


def time_calls(engine: CannedEngine, chat: Chat, settings: EpisodeSettings, rounds: int) -> None:
    """A conversation grows by 200 tokens a call. The calls within a quarter of each length are taken."""
    server, lengths = EndpointServer("127.0.0.1", MAX_CONTEXT), (8_000, 80_000)

    async def play() -> list[tuple[int, float]]:
        async with server.serving(Session(engine, chat, settings, Prompt(0, EXAMPLE, 0), 0), 0) as endpoint:
            return await asyncio.to_thread(converse, endpoint, lengths[-1] * 5 // 4)

    calls = [call for _ in range(rounds) for call in run_to_end(play())]
    run_to_end(server.close())
    print("| Tokens of history | Mean ms a call | Median |")
    for length in lengths:
        times = [1000 * seconds for tokens, seconds in calls if abs(tokens - length) <= length / 4]
        print(f"| {length:,} | {fmean(times):.2f} | {median(times):.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    parser.add_argument("--template", help="a file, in place of the model's")
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    source = Pretrained(options.model)
    chat = Chat(source.tokenizer, options.template)
    reply = words(50)
    engine = CannedEngine(chat, min(source.stop_ids), lambda request: reply)
    settings = EpisodeSettings(
        1, Sampling(1.0), 512, MAX_CONTEXT, MAX_CONTEXT, source.architecture.vocab, 1000, grammars_of(source)
    )
    time_calls(engine, chat, settings, options.rounds)
    play_many(options.episodes, engine, chat, settings)


if __name__ == "__main__":
    main()
