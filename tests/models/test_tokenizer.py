import json
import shutil

import pytest
import transformers
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from megarl.chat.template import Chat
from megarl.models.tokenizer import TokenizerFiles


def written(files, folder):
    folder.mkdir()
    files.write(folder)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def byte_level(models, tmp_path):
    """As DeepSeek-R1-Distill-Llama's: byte-level, under the name of Llama's SentencePiece class."""
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(BPE({piece: number for number, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    (folder := tmp_path / "model").mkdir()
    backend.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "LlamaTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": "x",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    shutil.copy(models["llama"] / "config.json", folder)
    return folder


def test_a_byte_level_tokenizer_under_a_wrong_name_keeps_its_spaces_also_when_exported(
    byte_level, tmp_path, caplog
):
    text, files = "two  words\né", TokenizerFiles(byte_level, "", "llama")
    expected = Tokenizer.from_file(str(byte_level / "tokenizer.json")).encode(text).ids
    assert files.tokenizer.encode(text) == expected and "would lose this tokenizer's spaces" in caplog.text
    assert written(files, tmp_path / "out")["tokenizer.json"] == (byte_level / "tokenizer.json").read_bytes()
    shutil.copy(byte_level / "config.json", tmp_path / "out")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode(text) == expected


def test_the_files_are_exported_byte_for_byte_but_for_a_replaced_template(models, tmp_path):
    source = shutil.copytree(models["llama"], tmp_path / "model")
    config = json.loads((source / "tokenizer_config.json").read_text())
    (source / "tokenizer_config.json").write_text(
        json.dumps(config | {"tokenizer_class": "PreTrainedTokenizerFast"})
    )
    own = {path.name: path.read_bytes() for path in [*source.glob("token*"), source / "chat_template.jinja"]}
    files = TokenizerFiles(source, "", "llama")
    shutil.rmtree(source)
    assert written(files, tmp_path / "same") == own
    Chat(files.tokenizer, "{{ messages[0].content }}")
    assert written(files, tmp_path / "new") == own | {"chat_template.jinja": b"{{ messages[0].content }}"}
