"""Trains a workload with TRL: trl_peer WORKLOAD ROWS FOLDER STEPS [MODEL [LORA_RANK]]"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl

from tools.benchmarks.workloads import IMAGE_SETTINGS, MODEL, WORKLOADS, reward

MICRO_BATCH = 8


class Recorder(transformers.TrainerCallback):
    """Writes each step under megarl's names."""

    def __init__(self, path: Path) -> None:
        self._path, self._tokens = path, 0

    def on_step_begin(self, *unused: Any, **more: Any) -> None:
        self._began = time.perf_counter()

    def on_log(self, *unused: Any, logs: Any = None, **more: Any) -> None:
        if "loss" in logs:
            row = {
                "time/step": time.perf_counter() - self._began,
                "tokens/total": float(logs["num_tokens"]) - self._tokens,
            }
            row["rollout/response_tokens"], self._tokens = (
                logs.get("completions/mean_length", 0),
                int(float(logs["num_tokens"])),
            )
            if torch.cuda.is_available():
                row["memory/reserved_gib"] = torch.cuda.max_memory_reserved() / 2**30
            with self._path.open("a") as file:
                print(json.dumps(row), file=file)


def score(completions: list[Any], expected: list[str], **unused: Any) -> list[float]:
    return [
        reward(said[0]["content"], {"expected": e}) for said, e in zip(completions, expected, strict=True)
    ]


def common_options(folder: str, steps: int, lr: float) -> dict[str, Any]:
    learning = dict(max_steps=steps, learning_rate=lr, lr_scheduler_type="constant")
    # Its default of recomputation would only slow it, and so would bf16 on a CPU.
    on_gpu = torch.cuda.is_available()
    device = dict(
        use_cpu=not on_gpu, bf16=on_gpu, gradient_checkpointing=False, model_init_kwargs={"dtype": "float32"}
    )
    output = dict(output_dir=folder, logging_steps=1, save_strategy="no", report_to="none", disable_tqdm=True)
    return {**learning, **device, **output}


def with_frozen_tower(path: str) -> tuple[Any, Any]:
    """SmolVLM and its processor, set up as in megarl's run. A tower that learnt would only slow TRL."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(path, dtype=torch.float32)
    for part in (model.model.vision_model, model.model.connector):
        part.requires_grad_(False)
    load: Any = transformers.AutoProcessor.from_pretrained
    return model, load(path, image_seq_len=16, padding_side="left", **IMAGE_SETTINGS)


def main(name: str, rows: str, folder: str, steps: str, model: str = MODEL, rank: str = "0") -> None:
    work = WORKLOADS[name]
    sizes = dict(
        num_generations=work.group_size,
        max_completion_length=work.max_new_tokens,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=work.prompts * work.group_size // MICRO_BATCH,
    )
    options = trl.GRPOConfig(
        shuffle_dataset=False, **sizes, beta=0.0, **common_options(folder, int(steps), work.lr)
    )
    prompts = datasets.Dataset.from_list([json.loads(line) for line in Path(rows).read_text().splitlines()])
    adapter = processor = None
    network: Any = model
    if "image" in prompts.column_names:
        prompts = prompts.cast_column("image", datasets.Image())
        network, processor = with_frozen_tower(model)
        options.model_init_kwargs = None
    if int(rank):
        import peft

        adapter = peft.LoraConfig(r=int(rank), lora_alpha=32, target_modules="all-linear")
    trl.GRPOTrainer(
        network,
        score,
        options,
        prompts,
        processing_class=processor,
        peft_config=adapter,
        callbacks=[Recorder(Path(folder) / "metrics.jsonl")],
    ).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
