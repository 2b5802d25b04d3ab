"""Checks that the GPU computes what it should."""

import json
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

import megarl
from megarl.batching.attention import attention_for
from megarl.batching.selfcheck import check_attention
from megarl.columns import REWARDS
from megarl.compat.megatron import supply_missing_extensions
from megarl.distributed.layout import Layout
from megarl.distributed.startup import open_mesh
from megarl.engines.local.engine import LocalEngine
from megarl.engines.protocol import Request, Sampling
from megarl.kernels.selfcheck import check_kernels
from megarl.models.fusions import fusion_problems
from megarl.models.placement import transformers_placement
from megarl.models.pretrained import Pretrained
from megarl.models.table import parameter_table
from megarl.recipes.grpo.__main__ import train
from megarl.resharding.transfer import ShardedWeights
from megarl.samples import IGNORED, Sample
from megarl.trainer.resolve import choose_layers
from tools.benchmarks.head import Problem
from tools.benchmarks.sharing import Bench, one_prompt, relative_error
from tools.benchmarks.workloads import read_steps
from tools.gpu_check.lab import BF16, Lab


def kernels(lab: Lab) -> None:
    """The Triton kernels against their torch references, and the fused head against autograd."""
    for dtype, limit in ((torch.float32, 1e-4), (torch.bfloat16, 0.02)):
        check_kernels(lab.device, dtype)
        problem = Problem(2, 64, 64, 1000, dtype, lab.device)
        error = lab.figures[f"head error in {dtype}"] = max(
            map(relative_error, problem.fused(), problem.naive())
        )
        assert error < limit


def fusions(lab: Lab) -> None:
    """Every start-up check, for which a run would only warn and fall back."""
    supply_missing_extensions()
    model = Pretrained(lab.experts()).architecture
    for te in {False, choose_layers("auto", lab.on_cuda) == "te"}:
        for cp in (1, 2):
            for name, problem in fusion_problems(
                model, Layout(cp, cp=cp), torch.bfloat16, te, lab.device
            ).items():
                lab.figures[f"{name}, CP {cp}{', Transformer Engine' * te}"] = problem or "works"
    assert set(lab.figures.values()) == {"works"}


def gradients(lab: Lab) -> None:
    """A dense model in bf16 against transformers in fp32."""
    compare_gradients(lab, lab.large(), limit=0.05)


def experts(lab: Lab) -> None:
    """Like `gradients`, with experts, where rounding also changes some tokens' routes."""
    compare_gradients(lab, lab.experts(), limit=0.15)


def compare_gradients(lab: Lab, model: str, limit: float) -> None:
    # Megatron 0.21 has a kernel for an untied embedding's gradient, from 3,073 tokens on.
    samples = one_prompt(24, 4, 12) if lab.toy else one_prompt(600, 4, 400)
    exact = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    expected = gradients_of_transformers(exact, samples, lab.device)
    with open_mesh(Layout()) as mesh:
        for label, recompute, share in (
            ("flat", False, False),
            ("prefix trees, recomputed", True, True),
            ("flat, selectively recomputed", "selective", False),
        ):
            bench = Bench(model, mesh, BF16, f"train.recompute={recompute}")
            first, second = (bench.update(samples, share, keep_gradient=False).metrics for _ in range(2))
            lab.figures[f"{label}: forward repeats"] = first["actor/entropy"] == second["actor/entropy"]
            lab.figures[f"{label}: error"] = relative_error(
                flat(gradients_of(bench, expected)), flat(expected)
            )
            assert lab.figures[f"{label}: forward repeats"] and lab.figures[f"{label}: error"] < limit, label


def gradients_of_transformers(
    model: Any,
    samples: Sequence[Sample],
    device: torch.device,
    more_inputs: Callable[[Sample], dict[str, Tensor]] = lambda sample: {},
) -> dict[str, Tensor]:
    """The gradients of the mean over tokens of -logprob * whitened return."""
    model.to(device)
    returns = np.concatenate(
        [np.full((s.labels != IGNORED).sum(), s.columns[REWARDS].sum()) for s in samples]
    )
    for sample in samples:
        inputs = {"input_ids": torch.tensor(sample.input_ids)[None], **more_inputs(sample)}
        logits = model(**{name: tensor.to(device) for name, tensor in inputs.items()}).logits[0]
        loss = torch.nn.functional.cross_entropy(
            logits, torch.tensor(sample.labels, device=device), reduction="sum"
        )
        (
            loss * (sample.columns[REWARDS].sum() - returns.mean()) / returns.std(ddof=1) / len(returns)
        ).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def gradients_of(bench: Bench, like: dict[str, Tensor]) -> dict[str, Tensor]:
    """The actor's gradients, under the names and in the shapes of transformers' in `like`."""
    actor = bench.actor
    own = {name: parameter.main_grad for name, parameter in actor.parameters.items()}
    found = {name: torch.empty_like(tensor) for name, tensor in like.items()}
    by_text_name = {name.replace("language_model.", ""): tensor for name, tensor in found.items()}
    target = transformers_placement(actor.source.architecture, [0])
    table = parameter_table(actor.source.architecture)
    for name in {str(entry.transformers) for entry in table if entry.only_stacked and entry.is_linear}:
        by_text_name[name] = by_text_name[name].mT
    gradients = ShardedWeights(actor.placement, own, torch.float32, actor.mesh.job, 1 << 30)
    for _ in gradients.stream(target, lambda shards: by_text_name):
        pass
    return found


def flat(tensors: dict[str, Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


def trees(lab: Lab) -> None:
    """Attention over shared prefixes against flat packs, at lengths that one compilation must serve."""
    check_attention(
        lambda pack, window: attention_for(pack, False, window), (16, 8, 128), torch.bfloat16, lab.device
    )
    with open_mesh(Layout()) as mesh:
        bench = Bench(lab.small(), mesh, BF16)
        for prompt in (40,) if lab.toy else (40, 300, 1111):
            off, on = (bench.update(one_prompt(prompt, 4, 20), share) for share in (False, True))
            error = lab.figures[f"error at {prompt} tokens"] = relative_error(on.gradient, off.gradient)
            assert on.metrics["tokens/computed"] < off.metrics["tokens/computed"], (
                "it fell back to flat packs"
            )
            assert error < 0.05


def decoding(lab: Lab) -> None:
    """The local engine's logprobs against transformers', and its speed with a CUDA graph and without."""
    count, length = (3, 6) if lab.toy else (64, 64)
    prompts = np.random.default_rng(0).integers(3, 100, (count, 32))
    requests = [Request((n,), prompts[n], length - n % 3, Sampling(1.0), n) for n in range(count)]
    with open_mesh(Layout()) as mesh:
        replicas = mesh.job.replicas(range(1), tp=1)
        assert replicas
        for label, path in (("dense", lab.large()), ("experts", lab.experts())):
            engine = LocalEngine(Pretrained(path), torch.bfloat16, replicas)
            engine.start()
            engine.load(Bench(path, mesh, BF16).actor.weights(512), 1)
            exact: Any = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
            exact.to(lab.device)
            for graphs in (False, True)[: 1 + lab.on_cuda]:
                engine.decoder.uses_graphs, way = graphs, f"{label}, {'graph' if graphs else 'plain'}"
                engine.decoder.clear_cache()
                done, moments = engine.decoder.start(requests), [time.perf_counter()]
                while len(done) < len(requests):
                    done |= engine.decoder.advance()
                    moments.append(time.perf_counter())
                second = done[requests[1].order]
                lab.figures[f"{way}: ms a token"] = 1000 * float(np.median(np.diff(moments)))
                tokens = torch.tensor([*prompts[1], *second.token_ids], device=lab.device)
                with torch.no_grad():
                    logprobs = exact(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])
                gap = float((logprobs[31:, 0].cpu() - torch.tensor(second.logprobs)).abs().mean())
                lab.figures[f"{way}: logprob gap"] = gap
                assert gap < 0.05 and engine.decoder.uses_graphs == graphs, way


def grpo(lab: Lab) -> None:
    """A small model learns in bf16, taking turns with the engine, and resumes from a checkpoint."""
    rows, reward = lab.folder / "rows.jsonl", lab.folder / "reward.py"
    rows.write_text(json.dumps({"prompt": "Say something in lower case:"}) + "\n")
    reward.write_text("def reward(response, row):\n    return sum(map(str.islower, response)) / 8\n")
    settings = [
        f"model.path={lab.small()}",
        f"data.train={rows}",
        f"reward.fn={reward}:reward",
        f"run.dir={lab.folder}/run",
        BF16,
        "train.lr=0.01",
        "rollout.engine=local",
        "rollout.offload=true",
        "rollout.max_new_tokens=8",
        "rollout.prompts_per_step=4",
        "checkpoint.every=2",
    ]
    for steps in (6, 12):  # the second run resumes the first
        train(megarl.load_config([*settings, f"train.steps={steps}"]))
    logged = read_steps(lab.folder / "run")
    first, last = logged[0]["reward/mean"], logged[-1]["reward/mean"]
    gap = max(step["rollout/logprob_gap"] for step in logged)
    lab.figures |= {"first reward": first, "last reward": last, "largest logprob gap": gap}
    lab.note_peak(max(step.get("memory/reserved_gib", 0) for step in logged))
    assert len(logged) == 12 and last > first + 0.1 and gap < 0.1
