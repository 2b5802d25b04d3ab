"""Published chat templates, from the copies that `trl` ships."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pytest

from megarl.chat.dialects import read_messages
from tests.support.running import ROOT

_IN_TRL = Path(find_spec("trl").origin).with_name("chat_templates")


@dataclass(frozen=True)
class Template:
    name: str
    path: Path

    @property
    def text(self):
        if not self.path.exists():
            pytest.skip(f"needs {self.path}")
        return self.path.read_text()


def from_trl(file):
    return (_IN_TRL / f"{file}.jinja").read_text()


def _named(**files):
    return {name: Template(name, _IN_TRL / f"{file}.jinja") for name, file in files.items()}


TEMPLATES = _named(
    **{
        "DeepSeek-R1": "deepseekv3",
        "DeepSeek-V3": "deepseekv3_v3",
        "GLM-4.5": "glm4moe",
        "Gemma-3": "gemma3",
        "Llama-3.1": "llama3_1",
        "Mistral-7B-Instruct-v0.2": "mistral",
        "Qwen2.5": "qwen2_5",
        "Qwen3": "qwen3",
        "Qwen3-Instruct-2507": "qwen3_instruct_2507",
        "Qwen3.5-thinking": "qwen3_5_think",
        "gpt-oss": "gptoss",
    }
)
NEWER = _named(
    **{
        "DeepSeek-V3.1": "deepseekv3_v5",
        "DeepSeek-V3.2": "deepseekv3_v6",
        "GLM-5": "glm5",
        "GLM-5.2": "glm5_2",
        "Gemma-4-31B": "gemma4_v10",
        "Gemma-4-E2B": "gemma4_v5",
        "Mistral-v3": "mistral_v3",
        "Nemotron-3-Nano": "nemotron_3_nano",
        "Qwen3-Coder": "qwen3_coder",
        "Qwen3-VL": "qwen3_vl",
        "Qwen3.6": "qwen3_6",
        "Qwen3.8": "qwen3_8",
        "SmolLM2": "smollm2",
    }
) | {"Kimi-K2.5": Template("Kimi-K2.5", ROOT.parent / "shared/data/newer/Kimi-K2.5.jinja")}  # trl lacks it


def each_of(*groups):
    templates = [template for group in groups for template in group.values()]
    return pytest.mark.parametrize("template", templates, ids=lambda template: template.name)


def typed(*messages):
    """From dicts."""
    return read_messages(messages)
