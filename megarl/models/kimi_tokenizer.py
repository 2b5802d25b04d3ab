"""Builds Kimi's tokenizer from its `tiktoken.model`, without running the code in its repository."""

import base64
import json
from pathlib import Path

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

VOCABULARY_FILE = "tiktoken.model"
MODEL_TYPES = ("kimi_k2", "kimi_k25")
_RESERVED = 256  # ids for special tokens, which follow the vocabulary

_UPPER, _LOWER = (
    rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# How Kimi K2 and K2.5 cut text before merging, which none of their data files records.
_PIECES = (
    *(r"\p{Han}+", _WORD % f"{_UPPER}*{_LOWER}+", _WORD % f"{_UPPER}+{_LOWER}*"),
    *(r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
)


class _Converter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        """Each line is a token in base64, and its rank."""
        pairs = map(bytes.split, filter(None, Path(tiktoken_url).read_bytes().splitlines()))
        return {base64.b64decode(token): int(rank) for token, rank in pairs}


def load_kimi_tokenizer(config_file: Path, template_file: Path) -> PreTrainedTokenizerFast:
    config = json.loads(config_file.read_bytes())
    backend = _Converter(str(config_file.with_name(VOCABULARY_FILE)), "|".join(_PIECES)).converted()  # type: ignore[no-untyped-call]
    first, named = backend.get_vocab_size(), config.get("added_tokens_decoder", {})
    for number in range(first, first + _RESERVED):
        token = named.get(str(number), {"content": f"<|reserved_token_{number}|>"})
        backend.add_tokens(
            [AddedToken(token["content"], special=token.get("special", True), normalized=False)]
        )
    roles = {
        name: config[name] for name in ("bos_token", "eos_token", "unk_token", "pad_token") if name in config
    }
    template = (
        template_file.read_text(encoding="utf-8") if template_file.is_file() else config.get("chat_template")
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **roles)  # type: ignore[no-untyped-call]
