"""Agents on the real SDKs, and the first one's task as an environment."""

import asyncio

import anthropic
import openai

import megarl


def score(text):
    return sum(map(ord, text)) % 7 / 6


def user(text):
    return {"role": "user", "content": text}


def reply_to(messages, api, streams):
    """The clients find the endpoint in the environment."""
    if api == "messages":
        client, options = anthropic.Anthropic().messages, dict(model="m", messages=messages, max_tokens=99)
        if not streams:
            return client.create(**options).content[0].text
        with client.stream(**options) as stream:
            return "".join(stream.text_stream)
    if api == "responses":
        result = openai.OpenAI().responses.create(model="m", input=messages, stream=streams)
        if not streams:
            return result.output_text
        return "".join(event.delta for event in result if event.type == "response.output_text.delta")
    result = openai.OpenAI().chat.completions.create(model="m", messages=messages, stream=streams)
    if not streams:
        return result.choices[0].message.content
    return "".join(chunk.choices[0].delta.content or "" for chunk in result)


def three_turns(row, endpoint):
    """Rows take the three interfaces in turn, streaming and not."""
    number, messages = int(row["answer"]), list(row["messages"])
    for turn in range(3):
        text = reply_to(messages, ("chat", "responses", "messages")[number % 3], streams=number % 2 == 1)
        messages += [{"role": "assistant", "content": text}, user(f"{endpoint.seed % 10 + turn}")]
    return score(text)


class ThreeTurns:
    def reset(self, row, seed):
        self.seed, self.turn = seed, 0
        return row["messages"]

    def step(self, reply):
        self.turn += 1
        done = self.turn == 3
        return megarl.Step(f"{self.seed % 10 + self.turn - 1}", score(reply) * done, done)


async def branching(row, endpoint):
    """Six calls: one, two at once after it, a sub-agent, one after an edit, and one after a summary."""
    client = openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)

    async def ask(*messages):
        completion = await client.chat.completions.create(model="m", messages=messages)
        return {"role": "assistant", "content": completion.choices[0].message.content}

    opening = [*row["messages"], await ask(*row["messages"])]
    left, right = await asyncio.gather(ask(*opening, user("on")), ask(*opening, user("on")))
    await ask({"role": "system", "content": "help"}, user(left["content"]))
    await ask(*opening, user("on"), right | {"content": right["content"] + "!"}, user("so"))
    return score((await ask(user("in short"), left, user("end")))["content"])


VERDICT = {
    "type": "object",
    "properties": {"w": {"enum": ["ab", "cab", "b"]}, "n": {"type": "integer", "minimum": 7, "maximum": 29}},
    "required": ["w", "n"],
    "additionalProperties": False,
}


def with_schema(row, endpoint):
    """A free turn, a turn under a schema, and another free one."""
    messages, create = list(row["messages"]), openai.OpenAI().chat.completions.create
    schema = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": VERDICT}}
    for options in (dict(max_tokens=5), dict(response_format=schema), dict(max_tokens=5)):
        choice = create(model="m", messages=messages, **options).choices[0]
        messages += [{"role": "assistant", "content": choice.message.content}, user("on")]
    return score(str(messages))
