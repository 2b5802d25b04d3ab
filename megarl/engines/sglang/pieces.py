"""Stop strings for a server that has no tokenizer.

A turn is requested in pieces, each continuing the last from the server's prefix cache. After each piece we
search the text, and cut it back to the token that completes a stop string. Streaming would waste fewer
tokens, but SGLang 1.0.1 resends the whole output in each event, and streams no flat sampling support.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from megarl.engines.protocol import Completion, Request

# A piece has this many tokens, or a quarter of the turn so far if that is more: few requests, little waste.
_SHORTEST_PIECE = 32


async def generate_in_pieces(
    generate: Callable[[Request], Awaitable[Completion]], request: Request
) -> Completion:
    """All pieces have the request's seed, which SGLang combines with each token's position."""
    assert request.stop
    whole = Completion([], [], finished=False)
    while True:
        rest = request.after(whole.token_ids)
        size = min(rest.max_new_tokens, max(_SHORTEST_PIECE, rest.continued // 4))
        piece = await generate(replace(rest, max_new_tokens=size))
        whole, sampled = whole.followed_by(piece), [*rest.sampled, *piece.token_ids]
        searched = len(sampled) - 1 if piece.finished else len(sampled)  # a stop token is no part of the text
        for length in range(rest.continued + 1, searched + 1):
            if string := request.stop.completed(sampled, length):
                return _cut_at_stop(whole, len(sampled) - length, string)
        if piece.finished or len(piece.token_ids) < size or size == rest.max_new_tokens:
            return whole


def _cut_at_stop(completion: Completion, surplus: int, string: str) -> Completion:
    """Drops the last `surplus` tokens, and as many values from each column, whichever its alignment."""
    token_ids = completion.token_ids[: len(completion.token_ids) - surplus]
    logprobs = completion.logprobs[: len(completion.logprobs) - surplus]
    columns = {column: values[: len(values) - surplus] for column, values in completion.columns.items()}
    return Completion(token_ids, logprobs, finished=True, columns=columns, stop_string=string)
