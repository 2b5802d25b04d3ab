"""Checks and times every single-GPU path on random weights, with no network: python -m tools.gpu_check

With `--toy`, the same steps run at a size that a CPU can take.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models

import megarl
from megarl.batching.attention import attention_for
from megarl.batching.selfcheck import forest_problem
from megarl.distributed import Layout, local_device, open_mesh
from megarl.kernels.selfcheck import check_kernels
from megarl.recipes.grpo.__main__ import train
from megarl.workers.offload import return_to_driver
from tools.benchmarks.head import Problem, measure
from tools.benchmarks.sharing import Bench, one_prompt, relative_error
from tools.benchmarks.workloads import read_steps

QWEN3_06B = dict(
    vocab_size=151_936,
    hidden_size=1024,
    intermediate_size=3072,
    num_hidden_layers=28,
    num_attention_heads=16,
    num_key_value_heads=8,
)
SMALL = dict(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
)


def write_model(folder: Path, shape: dict[str, int]) -> str:
    if not folder.exists():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(
            "qwen3", head_dim=128, tie_word_embeddings=True, eos_token_id=0, **shape
        )
        with local_device():
            transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
                folder
            )
        letters = Tokenizer(models.BPE({chr(code): code for code in range(256)}, []))
        transformers.PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="\0").save_pretrained(folder)
    return str(folder)


def double_in_place(pipe: Connection) -> None:
    tensor = ForkingPickler.loads(pipe.recv_bytes())
    pipe.send(float(tensor.mul_(2).sum()))


class Checks:
    """Each public method returns its figures, or raises."""

    def __init__(self, folder: Path, toy: bool) -> None:
        self._folder, self._toy, self._device = folder, toy, local_device()

    def kernels_against_twins(self) -> str:
        for dtype in (torch.float32, torch.bfloat16):
            check_kernels(self._device, dtype)
        problems = [
            Problem(2, 64, 64, 1000, dtype, self._device) for dtype in (torch.float32, torch.bfloat16)
        ]
        exact, rough = (max(map(relative_error, each.fused(), each.naive())) for each in problems)
        assert exact < 1e-4 and rough < 0.02, (exact, rough)
        return f"the fused head's gradients are within {exact:.1e} of autograd's, and {rough:.1e} in bf16"

    def forest_against_flat_attention(self) -> str:
        problem = forest_problem(attention_for, (16, 8, 128), torch.bfloat16, self._device)
        assert problem is None, problem
        with open_mesh(Layout()) as mesh:
            bench, errors = Bench(self._small(), mesh, "model.dtype=bfloat16"), []
            for prompt in (40,) if self._toy else (40, 300, 1111):
                off, on = (bench.update(one_prompt(prompt, 4, 20), share) for share in (False, True))
                assert on.metrics["tokens/computed"] < off.metrics["tokens/computed"], (
                    "it fell back to flat packs"
                )
                errors.append(relative_error(on.gradient, off.gradient))
        assert max(errors) < 0.05, errors
        return f"a model's bf16 gradients differ by {max(errors):.1e}"

    def offload_frees_memory(self) -> str:
        with open_mesh(Layout()) as mesh:
            actor = Bench(self._large(), mesh, "model.dtype=bfloat16").actor

            def in_use() -> int:
                return_to_driver(self._device)
                on_cuda = self._device.type == "cuda"
                return (
                    torch.cuda.memory_allocated()
                    if on_cuda
                    else sum(m.resident_bytes for m in actor.memories)
                )

            actor.optimizer.zero_gradients()
            actor.optimizer.step()
            weights, before = [p.detach().cpu().clone() for p in actor.parameters.values()], in_use()
            for memory in actor.memories:
                memory.offload()
            after = in_use()
            for memory in actor.memories:
                memory.restore()
            assert all(
                torch.equal(p.cpu(), w) for p, w in zip(actor.parameters.values(), weights, strict=True)
            )
        assert after < 0.05 * before, (before, after)
        return f"{before >> 20} MiB become {after >> 20}, and the weights come back equal"

    def another_process_shares_a_tensor(self) -> str:
        tensor, (ours, theirs) = torch.ones(1000, device=self._device), multiprocessing.Pipe()
        child = multiprocessing.get_context("spawn").Process(
            target=double_in_place, args=(theirs,), daemon=True
        )
        child.start()
        return_to_driver(self._device)
        ours.send_bytes(ForkingPickler.dumps(tensor[10:20]))
        assert ours.poll(120), "the other process did not answer"
        sums = ours.recv(), float(tensor.sum())
        child.join()
        assert sums == (20, 1010), sums
        return "its write to a view shows here"

    def grpo_in_bf16(self) -> str:
        (rows := self._folder / "rows.jsonl").write_text(
            json.dumps({"prompt": "Say something in lower case:"}) + "\n"
        )
        (reward := self._folder / "reward.py").write_text(
            "def reward(response, row):\n    return sum(map(str.islower, response)) / 8\n"
        )
        paths = [
            f"model.path={self._small()}",
            f"data.train={rows}",
            f"reward.fn={reward}:reward",
            f"run.dir={self._folder}/run",
        ]
        settings = "model.dtype=bfloat16 train.lr=0.01 rollout.engine=local rollout.offload=true"
        settings += " rollout.max_new_tokens=8 rollout.prompts_per_step=4"
        for steps in (6, 12):  # the second run resumes the first
            train(megarl.load_config([*paths, *settings.split(), f"train.steps={steps}"]))
        logged = read_steps(self._folder / "run")
        first, last = logged[0]["reward/mean"], logged[-1]["reward/mean"]
        gap = max(step["rollout/logprob_gap"] for step in logged)
        assert len(logged) == 12 and last > first + 0.1 and gap < 0.1, (first, last, gap)
        return f"reward {first:.2f} to {last:.2f}, logprob gap at most {gap:.1e}"

    def time_of_the_fused_loss(self) -> str:
        problem = Problem(
            *(2, 16, 32, 500) if self._toy else (16, 1024, 4096, 128_256), torch.bfloat16, self._device
        )

        def timed(way: str) -> str:
            seconds, memory = measure(getattr(problem, way), self._device)
            return f"{way} {1000 * seconds:.1f} ms, {memory:.0f} MiB"

        figures = [timed("fused"), timed("naive")]
        try:
            figures.append(timed("liger"))
        except Exception as error:  # it is optional, and must not cost the other figures
            figures.append(f"liger did not run ({error!r})")
        return "; ".join(figures)

    def time_of_a_training_pass(self) -> str:
        samples, figures = one_prompt(32, 2, 8) if self._toy else one_prompt(1024, 16, 512), []
        with open_mesh(Layout()) as mesh:
            bench = Bench(self._large(), mesh, "model.dtype=bfloat16", "train.micro_batch_tokens=12288")
            for name, share in {"flat": False, "forest": True}.items():
                best = min(
                    (bench.update(samples, share) for _ in range(3)), key=lambda each: each.seconds
                ).metrics
                figures.append(
                    f"{name}, computing {best['tokens/computed']} tokens: "
                    f"{best['speed/train_tokens_per_second']:.0f} tokens/s, "
                    f"{best['speed/tflops_per_rank']:.1f} TFLOP/s"
                )
        return "; ".join(figures)

    def _small(self) -> str:
        return write_model(self._folder / "small", SMALL)

    def _large(self) -> str:
        return self._small() if self._toy else write_model(self._folder / "large", QWEN3_06B)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true")
    toy, failed = parser.parse_args().toy, False
    if not (toy or torch.cuda.is_available()):
        parser.error("there is no GPU; --toy runs the same steps on a CPU")
    print(
        torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU", "with torch", torch.__version__
    )
    with tempfile.TemporaryDirectory() as folder:
        checks = Checks(Path(folder), toy)
        for name in (name for name in vars(Checks) if not name.startswith("_")):
            began = time.perf_counter()
            try:
                verdict, figures = "ok", getattr(checks, name)()
            except Exception:  # GPU time is dear, so the other checks still run
                verdict, figures, failed = "FAILED", traceback.format_exc(), True
            print(
                f"{verdict}: {name.replace('_', ' ')} ({time.perf_counter() - began:.0f} s): {figures}",
                flush=True,
            )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
