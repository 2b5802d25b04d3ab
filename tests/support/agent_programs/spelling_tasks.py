"""A taskset of the verifiers library, with a harness that needs no download."""

import openai
import verifiers.v1 as vf
from verifiers.v1.runtimes import ProgramResult


class Spelling(vf.Task[vf.TaskData]):
    @vf.reward
    async def letters(self, trace: vf.Trace) -> float:
        return sum(map(ord, trace.last_reply)) % 7 / 6

    @vf.metric
    async def number(self) -> float:
        return self.data.idx


class Spellings(vf.Taskset[Spelling, vf.TasksetConfig]):
    def load(self):
        return [Spelling(vf.TaskData(prompt=f"Spell {number}."), self.config.task) for number in range(5)]


class Twice(vf.Harness[vf.HarnessConfig]):
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        client = openai.AsyncOpenAI(base_url=endpoint, api_key=secret).chat.completions
        messages = [{"role": "user", "content": data.prompt}]
        first = (await client.create(model=ctx.model, messages=messages)).choices[0].message
        await client.create(
            model=ctx.model, messages=[*messages, first, {"role": "user", "content": "Again."}]
        )
        return ProgramResult(exit_code=0, stdout="", stderr="")


__all__ = ["Spellings", "Twice"]
