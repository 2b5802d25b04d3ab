"""Stop strings. In every engine, a turn ends at the first token after which its text contains one."""

from collections.abc import Sequence

from megarl.chat.template import Chat

_REPLACEMENT = "\ufffd"  # what the bytes of an incomplete character decode to


class StopStrings:
    """Detects stop strings token by token, while decoding as little text as possible."""

    def __init__(self, strings: Sequence[str], chat: Chat) -> None:
        self.strings, self._chat = tuple(strings), chat
        self._longest = max(map(len, strings))
        self._last_characters = {string[-1] for string in strings}
        self._spellings: dict[int, str] = {}  # by token

    def completed(self, sampled: Sequence[int], length: int) -> str | None:
        """The stop string that token `length - 1` completes, or None. Of several, the first to end.

        No earlier token of `sampled` may have completed one.
        """
        token = sampled[length - 1]
        if token not in self._spellings:
            self._spellings[token] = self._chat.spell([token])
        spelling = self._spellings[token]
        if _REPLACEMENT not in spelling and self._last_characters.isdisjoint(spelling):
            return None  # the usual case, which needs no decoding
        if not self._earliest_in(self._tail_text(sampled, length, self._longest + len(spelling))):
            return None
        # Confirm on the whole reply, whose text can differ in a leading space or at incomplete characters.
        return self._earliest_in(self._chat.decode(sampled[:length]))

    def _tail_text(self, sampled: Sequence[int], length: int, characters: int) -> str:
        """The text of enough trailing tokens to cover `characters`. It may begin inside a character."""
        tokens = characters
        while True:
            start = max(0, length - tokens)
            text = self._chat.spell(sampled[start:length])
            if start == 0 or len(text.lstrip(_REPLACEMENT)) >= characters:
                return text
            tokens += tokens // 2 + 1

    def _earliest_in(self, text: str) -> str | None:
        ends = {string: text.index(string) + len(string) for string in self.strings if string in text}
        return min(ends, key=ends.__getitem__, default=None)
