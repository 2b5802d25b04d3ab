"""The agent of `agents.py`. It imports little, as a thousand processes are forked with it."""

import http.client
import json
import os
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from megarl.agents.endpoint import Endpoint

CALLS = 4


def agent(row: dict[str, Any], endpoint: Endpoint, folder: str, others: int) -> float:
    """After its first call, it waits until all the others have made theirs."""
    connection = http.client.HTTPConnection(urlsplit(endpoint.base_url).netloc)
    headers, messages = {"Authorization": f"Bearer {endpoint.api_key}"}, []
    for number in range(CALLS):
        messages.append({"role": "user", "content": f"This is call {number}."})
        connection.request("POST", "/v1/chat/completions", json.dumps({"messages": messages}), headers)
        messages.append(json.load(connection.getresponse())["choices"][0]["message"])
        Path(folder, endpoint.api_key).touch()
        while len(os.listdir(folder)) < others:
            time.sleep(3)
    return 1
