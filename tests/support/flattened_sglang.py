"""The GRPO recipe, with SGLang servers whose config lacks the sections of three-axis rope."""

import megarl
from megarl.recipes.grpo.__main__ import train
from megarl.vision.qwen import QwenVision


def without_sections(vision, *arguments, original=QwenVision.sglang_files):
    files = original(vision, *arguments)
    rope = files["config.json"]["text_config"]["rope_parameters"]
    del rope["mrope_section"], rope["mrope_interleaved"]
    return files


if __name__ == "__main__":
    QwenVision.sglang_files = without_sections
    megarl.launch(train)
