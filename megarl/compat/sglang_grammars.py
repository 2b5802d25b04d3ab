"""Lets SGLang 1.0.1 sample under megarl's grammars. The launcher applies this, in SGLang's interpreter.

SGLang's own grammars need the server to load a tokenizer, always start at a reply's first token, and fail a
request when llguidance reaches one of its limits. An interrupted turn must go on where it was.
"""

import functools
import json
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

VOCABULARY_FILE = "grammar_vocabulary.json"  # in the model's folder
TOKENS_BEFORE = "grammar_tokens_before"  # in a request's `custom_params`


@functools.cache
def _compiler(folder: str) -> Any:
    stored = json.loads(Path(folder, VOCABULARY_FILE).read_bytes())
    grammars = runpy.run_path(str(Path(__file__).parents[1] / "engines/grammar.py"))
    return grammars["GrammarCompiler"](lambda: stored["tokenizer"], stored["vocab"], stored["stop_ids"])


@functools.cache
def _grammar_class() -> Any:
    from sglang.srt.constrained.llguidance_backend import GuidanceGrammar

    class Lenient(GuidanceGrammar):  # type: ignore[misc]
        """A matcher in error allows only stop tokens. megarl then finds that the reply is incomplete."""

        def accept_token(self, token: int) -> None:
            self.finished = self.finished or token in self.eos_tokens  # type: ignore[has-type]
            if not self.finished:
                self.ll_matcher.consume_token(token)

        def _check_err(self) -> None:
            pass

    return Lenient


def attach_grammars(module: Any) -> None:
    def attach(manager: Any, request: Any) -> bool:
        """Returns whether the request must wait for its grammar, which compiles in milliseconds."""
        parameters = request.sampling_params
        if parameters.ebnf:
            compiler = _compiler(manager.server_args.model_path)
            matcher = compiler.compile(parameters.ebnf).matcher_after(parameters.custom_params[TOKENS_BEFORE])
            request.grammar = _grammar_class()(compiler.vocabulary, parameters.ebnf, ll_matcher=matcher)
        return False

    module.GrammarManager.process_req_with_grammar = attach


PATCHES: dict[str, Callable[[Any], None]] = {"sglang.srt.constrained.grammar_manager": attach_grammars}
