"""An agent as that SDK's users write one."""

import json
import sys

from agents import Agent, Runner, function_tool


@function_tool
def look(word: str) -> str:
    """Looks a word up."""
    return f"found {word}"


agent = Agent(name="Looker", instructions="Be brief.", tools=[look])
print(Runner.run_sync(agent, json.load(sys.stdin)["messages"]).final_output)
