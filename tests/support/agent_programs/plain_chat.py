"""A harness of the verifiers library that needs no download. It writes each reply to `reply.txt`."""

import openai
import verifiers.v1 as vf
from verifiers.v1.runtimes import ProgramResult


class PlainChat(vf.Harness[vf.HarnessConfig]):
    EXECUTES_CODE = NEEDS_CONTAINER = False
    SUPPORTS_RESUME = True

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        messages = [{"role": "user", "content": data.prompt}]
        if not isinstance(data.prompt, str):
            messages = [{"role": each.role, "content": each.content} for each in data.prompt]
        client = openai.AsyncOpenAI(base_url=endpoint, api_key=secret).chat.completions
        reply = (await client.create(model=ctx.model, messages=messages)).choices[0].message.content
        await runtime.write("reply.txt", reply.encode())
        return ProgramResult(exit_code=0, stdout="", stderr="")


__all__ = ["PlainChat"]
