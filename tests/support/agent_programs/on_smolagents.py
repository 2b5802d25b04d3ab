"""An agent as that library's users write one."""

import json
import sys

from smolagents import OpenAIModel, ToolCallingAgent, tool


@tool
def look(word: str) -> str:
    """Looks a word up.

    Args:
        word: The word.
    """
    return f"found {word}"


agent = ToolCallingAgent([look], OpenAIModel("any"), max_steps=2)
print(agent.run(json.load(sys.stdin)["messages"][-1]["content"]))
