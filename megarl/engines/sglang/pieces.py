"""Stop strings for a server that has no tokenizer.

A turn is asked for in pieces, each of which continues the last from the server's prefix cache. It is
searched between them, and cut back to the token that completes a string. Streaming would waste fewer
tokens, but SGLang 1.0.1 sends all that it has so far in each event, and streams no flat kept sets.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from megarl.engines.protocol import Completion, Request

# A piece has this many tokens, or a quarter of those before it. So few are wasted, in few requests.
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
                return _stopped(whole, len(sampled) - length, string)
        if piece.finished or len(piece.token_ids) < size or size == rest.max_new_tokens:
            return whole


def _stopped(completion: Completion, surplus: int, string: str) -> Completion:
    """Without its last `surplus` tokens. A column of either alignment has as many values too many."""
    return Completion(
        completion.token_ids[: len(completion.token_ids) - surplus],
        completion.logprobs[: len(completion.logprobs) - surplus],
        finished=True,
        columns={column: values[: len(values) - surplus] for column, values in completion.columns.items()},
        stop_string=string,
    )
