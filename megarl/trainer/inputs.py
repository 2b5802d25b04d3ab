"""What a run reads beside its model: prompts, the chat template, the environment or agent, and rewards."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from megarl.agents.runner import AgentRunner, Agents
from megarl.config import Config
from megarl.data.chat import Chat
from megarl.data.dataset import Dataset, build_dataset
from megarl.data.order import BalancedSubset, PromptOrder, derive_seed
from megarl.data.sampling import find_sampler
from megarl.data.sources import find_files, needs_datasets, with_distinct_sources
from megarl.distributed.groups import HostGroup
from megarl.distributed.limit import JobLimit
from megarl.engines.protocol import Generator, Sampling
from megarl.engines.stopping import StopStrings
from megarl.envs.hosted import Environments
from megarl.envs.task import Opening, SingleReply, Tasks
from megarl.errors import UserError
from megarl.models.pretrained import Pretrained
from megarl.rewards.grader import Grader
from megarl.rewards.scheme import Scheme
from megarl.rollout.runner import EpisodeRunner, EpisodeSettings, Runner, shape_opening
from megarl.supervised.turns import Conversations
from megarl.teachers.remote import RemoteTeacher
from megarl.teachers.stopping import all_stops
from megarl.trainer.row_checks import check_for_rewards, check_markers, check_prompts

_LARGEST_ROWS = 64  # by their bytes, among which the longest prompt is sought


@dataclass
class Inputs:
    config: Config
    source: Pretrained
    chat: Chat
    entries: dict[str, list[str]]  # of `data.train` and `data.eval`, by split, for those that are used
    schemes: dict[str, Scheme]  # by split
    tasks: Tasks
    grader: Grader | None = None
    teacher: RemoteTeacher | None = None
    agents: Agents | None = None  # which play instead of `tasks`
    train: Dataset | None = None  # once `use_rows` is called, and if there are files
    eval: Dataset | None = None

    def check_rows(self, cache: Path) -> None:
        """One rank copies the files' rows to `cache`, checking each."""
        data, needs_prompt = self.config.data, not self.config.is_interactive
        is_supervised = self.config.sft.enabled
        for split, entries in self.entries.items():
            files = with_distinct_sources([find_files(entry, f"data.{split}") for entry in entries], entries)
            dataset = Dataset(
                build_dataset(files, data, cache / split, needs_prompt, self.chat.markers, is_supervised)
            )
            if (
                data.answer_key
                and not is_supervised
                and all(file.without_answer == file.rows for file in dataset.files)
            ):
                raise UserError(f"data.answer_key={data.answer_key} is empty in every row of data.{split}")
            prompts = [example for example in dataset.kinds() if example.messages]
            if is_supervised:
                for example in prompts:
                    self.conversations.samples(example, 0)
            else:
                check_prompts(dataset, self.chat, self.config)
            check_markers(prompts, self.chat)
            if self.grader:
                check_for_rewards(dataset, self.grader, self.schemes[split], self.config)

    def share_limit(self, limit: JobLimit) -> None:
        if self.grader:
            self.grader.job_slot = limit.slot
        if self.teacher:
            self.teacher.job_slot = limit.slot

    def check_teacher(self) -> None:
        if self.teacher:
            self.teacher.check_vocabulary(self.chat, len(self.source.tokenizer))

    def share_teacher_stops(self, ranks: HostGroup) -> None:
        """All ranks call this together."""
        if self.teacher:
            theirs = ranks.broadcast(
                self.teacher.find_stops(self.source.tokenizer) if ranks.rank == 0 else None
            )
            self.teacher.student_stops = self.source.stop_ids
            self.teacher.all_stops = all_stops(self.source.stop_ids, theirs)

    @cached_property
    def conversations(self) -> Conversations:
        source, eos = self.source, self.source.tokenizer.eos_token_id
        if not source.stop_ids:
            raise UserError("model.path names no stop token, with which a trained turn could end")
        eos = min(source.stop_ids) if eos is None else eos
        return Conversations(
            self.chat,
            source.stop_ids,
            eos,
            source.architecture.vocab,
            "dropped_text" in self.config.data.allow,
        )

    def use_rows(self, cache: Path) -> None:
        self.train = Dataset(cache / "train") if "train" in self.entries else None
        self.eval = Dataset(cache / "eval") if "eval" in self.entries else None

    def longest_prompt(self) -> int:
        """In tokens, among the largest training rows that are not skipped. It is 1 without such prompts."""
        if not (self.train and self.config.generates) or self.config.is_interactive:
            return 1
        lengths = []
        for example in self.train.largest(_LARGEST_ROWS):
            chat, opening = shape_opening(self.chat, example, Opening(example.messages))
            with suppress(UserError):  # the episode that draws this row reports it
                lengths.append(len(chat.encode(chat.render(opening.messages, opening.tools), opening=True)))
        return max((length for length in lengths if length <= self.config.prompt_limit), default=1)

    def evaluation_order(self) -> tuple[PromptOrder, int]:
        """With the number of its first positions that an evaluation takes."""
        rows, limit = self.eval, self.config.eval.max_prompts
        assert rows
        seed = derive_seed(self.config.run.seed, "eval")
        order = BalancedSubset(rows, seed, limit) if limit else PromptOrder(rows, seed, shuffle=False)
        return order, min(len(rows), limit or len(rows))

    def training_settings(self) -> EpisodeSettings:
        config, rollout = self.config, self.config.rollout
        assert rollout.max_context
        return EpisodeSettings(
            group_size=rollout.group_size,
            sampling=Sampling(
                rollout.temperature,
                rollout.top_p,
                rollout.most_kept,
                returns_kept=rollout.most_kept is not None,
                returns_routes=config.train.replay_routing,
            ),
            max_new_tokens=rollout.max_new_tokens,
            max_prompt_tokens=config.prompt_limit,
            max_context=rollout.max_context,
            vocab=self.source.architecture.vocab,
            max_turns=config.agent.max_calls if config.agent.key else config.env.max_turns,
            on_limit=config.env.on_limit,
            on_error=config.env.on_error,
            stop=StopStrings(rollout.stop, self.chat) if rollout.stop else None,
        )

    def runner(self, split: str, engine: Generator, settings: EpisodeSettings) -> Runner:
        if self.agents:
            # A teacher alone can train an agent that gives no score.
            is_graded = bool(self.schemes[split].parts) or (
                split == "train" and self.config.algorithm.estimator == "none"
            )
            return AgentRunner(engine, self.chat, self.agents, settings, is_graded)
        return EpisodeRunner(engine, self.chat, self.tasks, settings)

    def describe(self) -> Iterator[str]:
        """What was chosen where the configuration does not say."""
        for split, dataset in (("train", self.train), ("eval", self.eval)):
            if dataset and self.config.sft.enabled:
                yield f"data.{split}: {len(dataset):,} conversations."
                continue
            rows: dict[tuple[str | None, str | None], int] = {}
            for file in dataset.files if dataset else ():
                rows[file.prompt, file.answer] = rows.get((file.prompt, file.answer), 0) + file.rows
            for (prompt, answer), count in rows.items():
                prompts = f"the prompt in {prompt!r}" if prompt else "no prompt"
                answers = f"the reference answer in {answer!r}" if answer else "no reference answer"
                yield f"data.{split}: {count:,} rows with {prompts} and {answers}."
        rollout = self.config.rollout
        if rollout.most_kept and not (rollout.top_k or rollout.replay):
            yield f"rollout.top_p is set alone, so rollout.top_k is {rollout.most_kept}."
        if rollout.stop and not rollout.replay:  # as JSON, which tells a newline from a backslash and an n
            yield f"A turn also ends at any of {json.dumps(rollout.stop, ensure_ascii=False)}."
        if self.eval and self.config.generates:
            deciding = next(iter(self.schemes["eval"].deciding), "its return")
            yield f"An evaluation episode passes when {deciding} scores 1 or more."


@contextmanager
def open_inputs(config: Config, source: Pretrained) -> Iterator[Inputs]:
    """It involves no other rank."""
    data, trains = config.data, config.train.steps > 0
    chat = Chat(source.tokenizer, data.chat_template, data.chat_template_kwargs)
    if config.rollout.replay:
        yield Inputs(config, source, chat, {}, {}, SingleReply())
        return
    entries = {
        split: each for split, each in (("train", data.train if trains else []), ("eval", data.eval)) if each
    }
    for split, each in entries.items():
        for entry in each:
            if not needs_datasets(entry):
                find_files(entry, f"data.{split}")  # so that a mistyped path is refused at once
    if data.sampler:
        find_sampler(data)
    schemes = {"train": Scheme.for_training(config.reward)}
    if data.eval:
        schemes["eval"] = Scheme.for_evaluation(config.reward, config.eval.reward_fn, config.eval.pass_fn)
    keys = {part.function: part.key for scheme in reversed(schemes.values()) for part in scheme.parts}
    inputs = Inputs(config, source, chat, entries, schemes, SingleReply())
    with ExitStack() as stack:
        if keys:
            inputs.grader = stack.enter_context(closing(Grader(config.reward, keys)))
        if config.env.cls:
            has_reward = bool(schemes["train" if trains else "eval"].parts)
            environments = Environments(config.env, has_reward, has_prompts=bool(data.train) or not trains)
            inputs.tasks = stack.enter_context(closing(environments))
        if config.teacher.url and trains:
            inputs.teacher = stack.enter_context(closing(RemoteTeacher(config.teacher, config.reward)))
        if config.agent.key:
            assert config.rollout.max_context
            inputs.agents = stack.enter_context(closing(Agents(config.agent, config.rollout.max_context)))
        yield inputs
