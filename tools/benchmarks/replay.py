"""The logprob gap of a mixture of experts in bf16, with `train.replay_routing` and without."""

import argparse
import json
import tempfile
from pathlib import Path

import megarl
from megarl.recipes.grpo.__main__ import train
from tools.benchmarks.models import write_model
from tools.benchmarks.workloads import read_steps

SHAPE = dict(
    model_type="qwen3_moe",
    vocab_size=2048,
    hidden_size=256,
    num_hidden_layers=8,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=64,
    num_experts=32,
    num_experts_per_tok=4,
    moe_intermediate_size=128,
    norm_topk_prob=True,
    initializer_range=0.06,  # keeps the size of a vector through each product
)


def one_step(model: str, folder: Path, prompt_tokens: int, *settings: str) -> dict[str, float]:
    """The metrics of the last GRPO step, by default the first, on a model from `write_model`."""
    folder.mkdir()
    text = "".join(chr(ord("a") + number**2 % 23) for number in range(prompt_tokens))
    (folder / "rows.jsonl").write_text(json.dumps({"prompt": text, "answer": "a"}) + "\n")
    job = [f"model.path={model}", f"data.train={folder}/rows.jsonl", f"run.dir={folder}/run"]
    job += ["reward.fn=exact_match", "rollout.max_new_tokens=16", "rollout.prompts_per_step=2"]
    train(megarl.load_config([*job, "train.steps=1", "train.skip_zero_advantage=false", *settings]))
    return read_steps(folder / "run")[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", default=["local", "sglang"])
    options, lines = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder, "model"), SHAPE)
        for engine in options.engines:
            settings = [f"rollout.engine={engine}", "model.dtype=bfloat16", "rollout.max_new_tokens=64"]
            settings.append("rollout.max_context=128")
            free, replayed = (
                one_step(model, Path(folder, f"{engine}-{on}"), 32, *settings, f"train.replay_routing={on}")
                for on in (False, True)
            )
            before, after = free["rollout/logprob_gap"], replayed["rollout/logprob_gap"]
            lines.append(
                f"{engine}: the gap is {before:.4f}, and {after:.4f} with replay, "
                f"where {replayed['rollout/routing_mismatch']:.1%} of the choices differ"
            )
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
