"""Runs the comparison on the run's own layout and engine, and prints what it finds."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import numpy as np
import torch

from megarl.cli.check import fewest_ranks
from megarl.cli.compare.causes import expert_contrasts, find_cause
from megarl.cli.compare.layers import first_departure
from megarl.cli.compare.reference import Reference
from megarl.cli.compare.staleness import stale_tensors
from megarl.cli.compare.tokens import ComparedTokens, mean_gap, with_own_routes
from megarl.config import Config
from megarl.config.run import LogConfig
from megarl.engines.protocol import Sampling
from megarl.errors import UserError, first_line, printable
from megarl.generation.gap_sample import GapPrompt
from megarl.rollout.store import SampleFiles
from megarl.samples import Floats, Rollout
from megarl.trainer.inputs import open_source
from megarl.trainer.launch import reporting_failures
from megarl.trainer.resolve import pin_revisions
from megarl.trainer.rollouts import start_generation
from megarl.trainer.run import Run, end_without_model, trainer_of
from megarl.trainer.script_config import configuration_of
from megarl.workers.actor import Actor

FOLDER = "compare"  # in `run.dir`
_PROMPTS = 4
# The control has no image and little depth. It continues random tokens without truncation, since a reply
# that the model is sure of shows no gap.
_CONTROL_PROMPT, _CONTROL_TOKENS, _CONTROL_SAMPLES, _COMMON_TOKENS = 4, 48, 8, 20_000
_NEGLIGIBLE = 2e-5  # a gap that rounding in fp32 explains
_CLEARLY = 3  # one gap is clearly larger than another from this factor on
_SIGNIFICANT = 5  # standard errors


def compare(program: str, settings: Sequence[str]) -> int:
    """Returns the exit status: 1 if it has found a disagreement."""
    config = configuration_of(program, settings)
    if not config.generates:
        raise UserError("megarl compare needs a run that samples; this one has no engine")
    if "RANK" not in os.environ and (ranks := fewest_ranks(config)) > 1:
        from megarl.cli.torchrun import torchrun

        if 0 < torch.cuda.device_count() < ranks:
            start = "megarl torchrun --nnodes N ... -m megarl.cli compare"
            raise UserError(f"this layout needs {ranks} GPUs; start it on several nodes with `{start}`")
        return torchrun([f"--nproc-per-node={ranks}", "-m", "megarl.cli", "compare", program, *settings])
    with reporting_failures(lambda: config), Run(_shortened(config)) as run:
        comparison = _Comparison(run, config)
        comparison.run()
        end_without_model(run, f"The comparison's logs are in {run.dir}.")
    return int(comparison.has_found and run.mesh.rank == 0)  # other ranks must not end rank 0 early


def _shortened(original: Config) -> Config:
    """One small step of the run, in a folder of its own, and without what has no bearing on the gap."""
    config = pin_revisions(original)[0]
    config.teacher, config.log = type(config.teacher)(), LogConfig()
    source = open_source(config)  # in the run's own folder, which has its commits and copies of checkpoints
    config.model.path = source.address
    config.lora.path = str(source.adapter.folder) if source.adapter and source.adapter.folder else None
    rollout, train = config.rollout, config.train
    config.run.dir, config.run.init_from = str(Path(config.run.dir, FOLDER)), None
    rollout.prompts_per_step, rollout.group_size, rollout.filter_groups = _PROMPTS, 1, False
    rollout.max_staleness, rollout.verify_every = 0, 1
    train.steps, train.prompts_per_update = 1, None
    config.data.eval, config.data.sampler, config.eval.suites = [], None, {}
    train.replay_routing = bool(source.architecture.experts)  # it can score either way
    return config


class _Comparison:
    """The steps of the comparison. All training ranks run them together, and rank 0 prints."""

    def __init__(self, run: Run, original: Config) -> None:
        self._config, self._original, self._trainer = run.config, original, trainer_of(run)
        assert run.config.rollout.max_logprob_gap
        self._limit, self._revisions = run.config.rollout.max_logprob_gap, count()
        self._actor = Actor(run.source, run.config.model, run.config.train, run.mesh)
        self._generation = start_generation(self._trainer, self._actor, [], needs_groups=False)
        self.has_found = False

    def run(self) -> None:
        with self._trainer.context.store.files("compare") as files:
            revision, rollout = next(self._revisions), self._config.rollout
            generated = self._generation.collect(1, revision, files)
            self._trainer.reporter.trajectories.log(1, "train", generated.trajectories)
            played = files.rollout(generated.infos, rollout.temperature)
            model = self._actor.source.architecture
            ids = np.random.default_rng(0).integers(min(model.vocab, _COMMON_TOKENS), size=_CONTROL_PROMPT)
            sampling = Sampling(1.0, returns_routes=bool(model.experts))
            prompt = GapPrompt(ids.astype(np.int32), _CONTROL_TOKENS, sampling=sampling)
            control = self._sample(prompt, revision, files)
            self._trainer.reporter.display.doing("comparing")
            self._compare_models(ComparedTokens(self._actor, [played, control]))
            self._compare_after_sync(prompt, ComparedTokens(self._actor, [control]).gap())
        if not self.has_found:
            self._say("\nNothing was found: they agree within rounding.")
        if self._original.run.init_from or any(
            Path(self._original.run.dir).expanduser().glob("checkpoints/step_*")
        ):
            key = "lora.path" if self._config.lora.is_on else "model.path"
            self._say(f"These are the weights in {key}. For trained ones, give a checkpoint's folder there.")

    def _sample(self, prompt: GapPrompt, revision: int, files: SampleFiles) -> Rollout:
        infos = self._generation.sample_on(prompt, revision, files).gap_sample[:_CONTROL_SAMPLES]
        self._actor.mesh.claim_device()
        return files.rollout(infos, temperature=1.0)

    def _compare_models(self, tokens: ComparedTokens) -> None:
        engine, replayed = tokens.engine, tokens.trainer()
        own = tokens.trainer(with_own_routes) if self._config.train.replay_routing else replayed
        gap = mean_gap(replayed if self._original.train.replay_routing else own, engine)
        reference, theirs = self._reference(tokens)
        self._say(
            f"\nThe mean logprob gap on {len(engine):,} sampled tokens, where the limit is {self._limit:g}:"
        )
        self._say(f"  engine and trainer        {gap:.2g}")
        if theirs is not None:
            self._say(f"  engine and transformers   {mean_gap(engine, theirs):.2g}")
            self._say(f"  trainer and transformers  {mean_gap(own, theirs):.2g}")
        gaps = np.nan_to_num(np.abs(replayed - engine), nan=1e9, posinf=1e9)
        cause = find_cause(tokens, gaps) if gaps.mean() > _NEGLIGIBLE else None
        starts_at_image = _starts_at_image(tokens, gaps, self._limit)
        disagree = bool(gap > self._limit or cause or starts_at_image)
        if not (disagree or (theirs is not None and mean_gap(own, theirs) > self._limit)):
            return
        self.has_found = True
        odd = _odd_one_out(engine, own, theirs) if theirs is not None else None
        self._say(f"\nThe odd one out is {odd}." if odd else "\nThere is no clear odd one out.")
        if disagree:
            self._describe_depth(tokens, gaps)
            self._describe_routes(tokens, gaps, mean_gap(own, engine))
        if starts_at_image:
            after, without = (gaps[where].mean() for where in (tokens.follows_image, ~tokens.follows_image))
            self._say(f"The gap starts at an image: it is {after:.2g} after one, and {without:.2g} without.")
        if cause:
            self._say(f"{cause.description}. Without that, the gap is {cause.remaining:.2g}.")
        elif starts_at_image:
            self._say("They see other pixels, or their vision towers differ. Check data.image_kwargs.")
        if theirs is not None and odd != "the engine":
            self._say(first_departure(tokens, np.abs(own - theirs), reference))

    def _reference(self, tokens: ComparedTokens) -> tuple[Reference | None, Floats | None]:
        """transformers' model on rank 0, and its logprobs on all ranks."""
        actor, reference, logprobs = self._actor, None, None
        if actor.mesh.rank == 0:
            try:
                reference = Reference(actor.source, actor.dtype, actor.mesh.device)
                logprobs = reference.logprobs(tokens.samples, tokens.temperatures)
            except Exception as error:  # such as a format or a family that transformers cannot load here
                reference = None
                self._say(f"\ntransformers is left out: {first_line(error)}")
        return reference, actor.mesh.broadcast(logprobs)

    def _describe_depth(self, tokens: ComparedTokens, gaps: Floats) -> None:
        positions = tokens.positions
        edges = [0, *(4**power for power in range(2, 12) if 4**power <= positions.max())]
        spans = np.digitize(positions, edges) - 1
        means = {edges[span]: gaps[spans == span].mean() for span in np.unique(spans)}
        shallow, deep = np.array_split(gaps[np.argsort(positions, kind="stable")], 4)[::3]
        verb = "grows" if deep.mean() > 2 * shallow.mean() + _NEGLIGIBLE else "does not grow"
        listed = ", ".join(f"{mean:.2g} from position {edge:,}" for edge, mean in means.items())
        self._say(f"The gap {verb} with depth: {listed}.")

    def _describe_routes(self, tokens: ComparedTokens, gaps: Floats, with_own: float) -> None:
        if not self._config.train.replay_routing:
            return
        contrasts = expert_contrasts(tokens, gaps)
        layer, expert = np.unravel_index(contrasts.argmax(), contrasts.shape)
        if gaps.mean() < with_own / 2:
            advice = "" if self._original.train.replay_routing else " Set train.replay_routing=true."
            self._say(
                f"The gap follows the routes: with the engine's, it falls to {gaps.mean():.2g}.{advice}"
            )
        elif contrasts.max() > _SIGNIFICANT:
            self._say(f"The gap follows the routes: it is largest after expert {expert} of layer {layer}.")
        else:
            self._say("The gap does not follow the routes.")

    def _compare_after_sync(self, prompt: GapPrompt, before: float) -> None:
        @contextmanager
        def sample_after_sync() -> Iterator[ComparedTokens]:
            revision = next(self._revisions)
            with self._trainer.context.store.files(f"compare-{revision}") as files:
                yield ComparedTokens(self._actor, [self._sample(prompt, revision, files)])

        too_large = max(_CLEARLY * before, _NEGLIGIBLE)
        gap, stale = stale_tensors(self._actor, sample_after_sync, too_large)
        self._say(
            f"\nOn short prompts, the gap is {before:.2g}, and {gap:.2g} once all weights have changed."
        )
        if len(stale) == 1:
            self._say(f"The engine has a stale tensor: a sync does not update {stale[0]}.")
        elif stale:
            self._say("The engine is stale: most of a sync does not reach it.")
        elif gap > max(too_large, self._limit):
            self._say(
                "That is over the limit, although no tensor is stale. The engine's precision may be too low."
            )
        self.has_found |= bool(stale) or gap > max(too_large, self._limit)

    def _say(self, line: str) -> None:
        if self._actor.mesh.rank == 0:
            print(printable(line), flush=True)


def _starts_at_image(tokens: ComparedTokens, gaps: Floats, limit: float) -> bool:
    after = tokens.follows_image
    return bool(after.any() and gaps[after].mean() > max(_CLEARLY * gaps[~after].mean(), limit / 2))


def _odd_one_out(engine: Floats, trainer: Floats, transformers: Floats) -> str | None:
    """The one without which the other two agree clearly better than either does with it."""
    without = {
        "the engine": mean_gap(trainer, transformers),
        "the trainer": mean_gap(engine, transformers),
        "transformers": mean_gap(engine, trainer),
    }
    odd, second, _ = sorted(without, key=without.__getitem__)
    return odd if 2 * without[odd] < without[second] else None
