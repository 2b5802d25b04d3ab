"""An agent and a reward that take their time, so that a signal finds them at work. No score is below 1."""

import subprocess
import time

from tests.support.agent_programs.functions import ask


def agent(row, endpoint):
    reply = ask(endpoint, row["messages"])["content"]
    subprocess.run(["sleep", str(0.1 * (endpoint.seed % 4))], check=True)  # a tool
    return reply or ""


def score(response):
    return 1 + sum(map(ord, response.replace("<s>", ""))) % 5  # only the log shows special tokens


def reward(response, row):
    time.sleep(0.05)
    return score(response)
