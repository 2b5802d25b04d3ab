"""Tracks which tokens a grammar allows next, with llguidance.

SGLang's interpreter runs this file too, so that both engines mask the same tokens. It must not import megarl.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from types import SimpleNamespace
from typing import Any

_REMEMBERED_GRAMMARS, _REMEMBERED_CHECKS = 64, 1024
_LEXER_FUEL = 2_000_000  # llguidance's limit on the work for one mask, at ten times its default


@dataclass(frozen=True)
class Grammar:
    """The replies that a request allows. A stop token is allowed only where a reply is complete."""

    lark: str  # in llguidance's dialect of Lark
    start: Any  # a matcher that has consumed nothing
    opening: tuple[int, ...] = ()  # the start of the reply, if the prompt already holds it

    def matcher_after(self, sampled: Sequence[int]) -> Any:
        """A new `LLMatcher`. If the tokens do not fit, it is in error, and allows only stop tokens."""
        matcher = self.start.deep_copy()
        matcher.consume_tokens([*self.opening, *sampled])
        return matcher

    def is_complete(self, sampled: Sequence[int]) -> bool:
        """Whether a reply may end after these tokens."""
        matcher = self.matcher_after(sampled)
        return bool(matcher.is_accepting() and not matcher.is_error())


class GrammarCompiler:
    """Compiles grammars for one vocabulary, which it reads when the first grammar comes."""

    def __init__(self, tokenizer_json: Callable[[], str], vocab: int, stop_ids: Collection[int]) -> None:
        self._tokenizer_json, self._vocab, self._stop_ids = tokenizer_json, vocab, sorted(stop_ids)
        self.compile = lru_cache(_REMEMBERED_GRAMMARS)(self._compile)
        self.check = lru_cache(_REMEMBERED_CHECKS)(self._check)

    def _check(self, lark: str) -> None:
        """Like `compile`, but it keeps no matcher in memory."""
        self._compile(lark)

    def _compile(self, lark: str) -> Grammar:
        """Raises `ValueError` for a grammar that llguidance cannot enforce."""
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(step_lexer_fuel=_LEXER_FUEL, verbose_errors=False)
        matcher = LLMatcher(self.vocabulary, lark, log_level=0, limits=limits)
        if matcher.is_error():
            raise ValueError(matcher.get_error().splitlines()[0].rpartition("JSON schema: ")[2])
        return Grammar(lark, matcher)

    @cached_property
    def vocabulary(self) -> Any:
        """An `LLTokenizer` in which special tokens other than stop tokens are text, as in a parsed reply."""
        from llguidance import LLTokenizer, TokenizerWrapper

        if not self._stop_ids:
            raise ValueError("the model has no stop token, with which a reply could end")
        stored = LLTokenizer(self._tokenizer_json(), eos_token=0, slices=[])
        known = range(min(self._vocab, stored.vocab_size))
        tokens = [stored.decode_bytes([token]) for token in known] + [b""] * (self._vocab - len(known))
        for token in self._stop_ids:
            tokens[token] = b"\xff" + tokens[token]  # llguidance's mark of a token that is no text
        plain = _Tokens(tokens=tokens, eos_token_id=self._stop_ids[0], bos_token_id=None, stored=stored)
        return LLTokenizer(TokenizerWrapper(plain), eos_token=self._stop_ids)


class _Tokens(SimpleNamespace):
    """What llguidance asks of a tokenizer."""

    def __call__(self, text: bytes) -> list[int]:
        return list(self.stored.tokenize_bytes(text, parse_special=True))
