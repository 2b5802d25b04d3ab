"""Kimi's `tiktoken.model`, against tiktoken itself, which SGLang's environment has."""

import base64
import json
import shutil
import subprocess

import pytest
from transformers import AutoTokenizer

from megarl.config.engine import EngineConfig
from megarl.engines.sglang.launch import find_python
from megarl.models.kimi_tokenizer import _PIECES
from megarl.models.pretrained import Pretrained
from tests.support import tiny

MERGED = ["he", "ll", "hell", " w", "12", "123", "1234", "oW", "'S", "IT", "  ", "\n\n", "a中", "中", "中文"]
TEXT = "helloWorld IT'S 12345 a中文  w\n\n<|im_end|><think>é<|reserved_token_400|> hell"
ORACLE = """
import json, sys, tiktoken, tiktoken.load
path, pattern, special, text = json.load(sys.stdin)
ranks = tiktoken.load.load_tiktoken_bpe(path)
encoding = tiktoken.Encoding("kimi", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)
print(encoding.encode(text, allowed_special="all"))
"""


@pytest.fixture
def folder(models, tmp_path):
    """The tokenizer's files as Kimi has them, with a made-up vocabulary of 275 tokens."""
    folder = shutil.copytree(models["deepseek_v3"], tmp_path / "kimi", ignore=shutil.ignore_patterns("tok*"))
    tiny.rename_to_kimi(folder)
    halves = ["中".encode()[:2], "文".encode()[:2], "文".encode(), b"zz"]
    tokens = [*(bytes([byte]) for byte in range(256)), *halves, *map(str.encode, MERGED)]
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    named = {275: ("[BOS]", True), 277: ("<|im_end|>", True), 280: ("<think>", False), 530: ("[PAD]", True)}
    config = dict(
        added_tokens_decoder={n: dict(content=text, special=special) for n, (text, special) in named.items()},
        auto_map={"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        tokenizer_class="TikTokenTokenizer",
        bos_token="[BOS]",
        eos_token="<|im_end|>",
        pad_token="[PAD]",
    )
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('the code of the repository was run')")
    return folder


def test_it_gives_tiktokens_ids_and_so_does_its_export_in_plain_transformers(folder, tmp_path):
    special = {"<|im_end|>": 277, "<think>": 280, "<|reserved_token_400|>": 400}
    given = json.dumps([str(folder / "tiktoken.model"), "|".join(_PIECES), special, TEXT])
    command = [find_python(EngineConfig()), "-c", ORACLE]
    expected = json.loads(
        subprocess.check_output(command, input=given, text=True, env={"TIKTOKEN_CACHE_DIR": ""})
    )
    source = Pretrained(str(folder))
    (tmp_path / "export").mkdir()
    source.tokenizer_files.write(tmp_path / "export")
    for tokenizer in (source.tokenizer, AutoTokenizer.from_pretrained(tmp_path / "export")):
        assert tokenizer.encode(TEXT) == expected and tokenizer.decode(expected) == TEXT
        assert (tokenizer.eos_token_id, tokenizer.pad_token_id, len(tokenizer)) == (277, 530, 531)
        assert "<think>" in tokenizer.decode(expected, skip_special_tokens=True) and tokenizer.chat_template


def test_text_is_cut_at_a_change_of_case_after_three_digits_and_around_han(folder):
    backend = Pretrained(str(folder)).tokenizer.backend_tokenizer
    text = "helloWorld IT'S 12345 a中文"
    pieces = [text[start:end] for _, (start, end) in backend.pre_tokenizer.pre_tokenize_str(text)]
    assert pieces == ["hello", "World", " IT'S", " ", "123", "45", " a", "中文"]
