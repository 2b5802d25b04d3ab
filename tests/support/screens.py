"""An environment, a tool and a reward that use pictures."""

import base64
import json
from pathlib import Path

import PIL.Image

import megarl
from tests.support.pictures import encoded, picture


class Screens:
    """Shows three screens in three forms. The last is a file that it overwrites, as screenshot tools do."""

    def __init__(self, folder, fault=None, text="<|image_pad|>"):
        self.file, self.fault, self.turn = Path(folder, f"screen-{id(self)}.png"), fault, 0
        self.text = text

    def reset(self, row, seed):
        self.seed = seed % 1000
        parts = [{"type": "image", "image": picture(self.seed, 40, 16)}, {"type": "text", "text": "go"}]
        return [{"role": "user", "content": parts}]

    def step(self, reply):
        self.turn += 1
        if self.fault:
            return megarl.Step(encoded(picture(0))[:90])
        if self.turn == 1:
            return megarl.Step([picture(self.seed + 1, 16, 32)])
        if self.turn == 2:
            picture(len(reply) % 2).save(self.file)
            parts = [{"type": "text", "text": self.text}, {"type": "image", "image": str(self.file)}]
            return megarl.Step([{"role": "user", "content": parts}])
        self.file.write_text("overwritten")
        return megarl.Step(reward=sum(map(ord, reply)) % 7 / 6, done=True)


class TextOnly(Screens):
    def reset(self, row, seed):
        super().reset(row, seed)
        return row["prompt"]


def screenshot(window: int):
    """Takes a screenshot.

    Args:
        window: Its number.
    """
    return [f"window {window}", picture(window)]


def look(response, messages, row, prompt):
    """Opens every image of the conversation, and reports their sizes."""
    assert prompt in ("see ?", "no picture")
    parts = [
        part for message in messages if isinstance(message["content"], list) for part in message["content"]
    ]
    paths = [part["image"] for part in parts if part["type"] == "image"] + row.get("images", [])
    sizes = [PIL.Image.open(path).size for path in paths]
    return {"score": sum(map(ord, response)) % 7 / 6, "sizes": json.dumps(sizes)}


def agent(row, endpoint):
    """Sends the row's messages as they are, and then a screenshot."""
    import openai

    client, messages = openai.OpenAI(), list(row["messages"])
    messages.append({"role": "assistant", "content": ask(client, messages)})
    url = "data:image/png;base64," + base64.b64encode(encoded(picture(9, 8, 32))).decode()
    return ask(
        client, [*messages, {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    )


def ask(client, messages):
    return client.chat.completions.create(model="policy", messages=messages).choices[0].message.content
