"""Stop strings. Every engine ends a turn by this one rule.

A turn ends at the first token with which the text of its sampled tokens holds one of the strings.
"""

from collections.abc import Sequence

from megarl.chat.template import Chat

_BROKEN = "\ufffd"  # what the bytes of an incomplete character decode to


class StopStrings:
    def __init__(self, strings: Sequence[str], chat: Chat) -> None:
        self.strings, self._chat = tuple(strings), chat
        self._longest = max(map(len, strings))
        self._last_characters = {string[-1] for string in strings}
        self._spellings: dict[int, str] = {}  # by token

    def completed(self, sampled: Sequence[int], length: int) -> str | None:
        """The string that the last of `sampled[:length]` completes, given that none before it did.

        Of several, it is the one that ends first.
        """
        token = sampled[length - 1]
        if token not in self._spellings:
            self._spellings[token] = self._chat.spell([token])
        spelling = self._spellings[token]
        if _BROKEN not in spelling and self._last_characters.isdisjoint(spelling):
            return None  # as for most tokens, with nothing decoded
        if not self._first_in(self._ending(sampled, length, self._longest + len(spelling))):
            return None
        # The reply is decoded whole, which can differ in a leading space or around broken characters.
        return self._first_in(self._chat.decode(sampled[:length]))

    def _ending(self, sampled: Sequence[int], length: int, characters: int) -> str:
        """The text of enough last tokens for that many characters. They may begin inside a character."""
        tokens = characters
        while True:
            start = max(0, length - tokens)
            text = self._chat.spell(sampled[start:length])
            if start == 0 or len(text.lstrip(_BROKEN)) >= characters:
                return text
            tokens += tokens // 2 + 1

    def _first_in(self, text: str) -> str | None:
        ends = {string: text.index(string) + len(string) for string in self.strings if string in text}
        return min(ends, key=ends.__getitem__, default=None)
