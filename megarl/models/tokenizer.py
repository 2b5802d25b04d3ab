"""Loads a checkpoint's tokenizer, and copies its files into exports."""

import json
import logging
from pathlib import Path
from typing import Any

from transformers import (
    CONFIG_MAPPING,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)

from megarl.errors import UserError
from megarl.models import kimi_tokenizer as kimi

logger = logging.getLogger(__name__)

_CONFIG, TEMPLATE_FILE = "tokenizer_config.json", "chat_template.jinja"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_OTHER_FILES = ("merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.json")
TOKENIZER_FILES = (_CONFIG, TEMPLATE_FILE, *_VOCABULARIES, *_OTHER_FILES, kimi.VOCABULARY_FILE)
_ROUND_TRIP_TEXT = "Two words,\nand more."


class TokenizerFiles:
    """A tokenizer and its files, kept in memory because the folder may be gone by the time of an export."""

    def __init__(self, folder: Path, name: str, model_type: str) -> None:
        # Without its files, transformers would silently build an empty tokenizer.
        is_kimi = model_type in kimi.MODEL_TYPES and (folder / kimi.VOCABULARY_FILE).is_file()
        is_usual = any((folder / file).is_file() for file in _VOCABULARIES)
        if not (is_usual or is_kimi):
            raise UserError(f"model.path: {name} has no tokenizer files")
        # transformers fails on `rope_scaling` in the config.json of an unknown model type, such as Kimi's.
        config = None if model_type in CONFIG_MAPPING else PreTrainedConfig()
        self.tokenizer: PreTrainedTokenizerBase
        try:
            if is_usual:
                self.tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
            else:
                self.tokenizer = kimi.load_kimi_tokenizer(folder / _CONFIG, folder / TEMPLATE_FILE)
            self._is_misnamed = not is_usual or self._load_as_stored(folder)
        except Exception as error:
            raise UserError(f"model.path: the tokenizer of {name} does not load: {error}") from error
        names = {*TOKENIZER_FILES, *self.tokenizer.vocab_files_names.values()}
        paths = [*(folder / file for file in names), *folder.glob("additional_chat_templates/*.jinja")]
        self._files = {str(path.relative_to(folder)): path.read_bytes() for path in paths if path.is_file()}
        if not is_usual:  # so that an export needs no code of the repository's either
            settings = json.loads(self._files[_CONFIG])
            settings.pop("auto_map", None)
            self._files[_CONFIG] = json.dumps(settings).encode()
            self._files["tokenizer.json"] = self.tokenizer.backend_tokenizer.to_str().encode()
        self._original_template = self.tokenizer.chat_template
        self.preamble = ""  # the Jinja that exports put before their chat template

    @property
    def changed_template(self) -> str | None:
        """The chat template for exports, or None if that is the checkpoint's original template."""
        template = self.tokenizer.chat_template
        if self.preamble and isinstance(template, str) and self.preamble not in template:
            return self.preamble + template
        return None if template == self._original_template else str(template)

    def as_json(self) -> str:
        """The tokenizer as the `tokenizers` library stores it, which grammars need."""
        if not isinstance(self.tokenizer, PreTrainedTokenizerFast):
            raise ValueError("the model's tokenizer has no tokenizer.json")
        return str(self.tokenizer.backend_tokenizer.to_str())

    def write(self, folder: Path) -> None:
        """Writes the original files, apart from a changed chat template or a corrected `tokenizer_class`."""
        files, template = dict(self._files), self.changed_template
        config: dict[str, Any] = json.loads(files.get(_CONFIG, b"{}"))
        changes = {"tokenizer_class": "PreTrainedTokenizerFast"} if self._is_misnamed else {}
        if template is not None:
            files = {name: data for name, data in files.items() if "chat_template" not in name}
            files[TEMPLATE_FILE] = template.encode()
            if "chat_template" in config:
                changes["chat_template"] = template
        if changes:
            files[_CONFIG] = json.dumps(config | changes, indent=2, ensure_ascii=False).encode() + b"\n"
        for name, data in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)

    def _load_as_stored(self, folder: Path) -> bool:
        """Switches to the plain tokenizer.json if the named class loses text, and returns whether it did.

        transformers 5 rebuilds a tokenizer from its class name, which some checkpoints give wrongly.
        """
        if _round_trips(self.tokenizer) or not (folder / "tokenizer.json").is_file():
            return False
        stored = PreTrainedTokenizerFast.from_pretrained(folder)
        if not _round_trips(stored):
            return False
        logger.warning(
            f"{folder / _CONFIG} names {type(self.tokenizer).__name__}, which would lose this "
            "tokenizer's spaces. tokenizer.json is used as it is, and exports name PreTrainedTokenizerFast"
        )
        self.tokenizer = stored
        return True


def _round_trips(tokenizer: PreTrainedTokenizerBase) -> bool:
    ids = tokenizer.encode(_ROUND_TRIP_TEXT, add_special_tokens=False)
    return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False)).strip() == _ROUND_TRIP_TEXT
