"""Wires the packages around the core into a run: environments, agents, graders, LoRA, images and SFT.

No other module of the core imports those packages. The core sees them as `Tasks`, `Runner` and `Scorer`.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from megarl.agents.runner import AgentRunner, Agents
from megarl.algorithms.importance import reads_sampler
from megarl.chat.dialects import Unreadable
from megarl.chat.message import Message, Text
from megarl.chat.template import Chat
from megarl.config import Config
from megarl.config.loading import blaming_suite, suites_of
from megarl.data.dataset import Dataset, build_dataset
from megarl.data.rows import Example
from megarl.data.sampling import find_sampler
from megarl.data.sources import find_files, needs_datasets, with_distinct_sources
from megarl.distributed.limit import JobLimit, Slot
from megarl.distributed.ranks import Replicas
from megarl.engines.grammar import GrammarCompiler
from megarl.engines.protocol import Generator, Sampling
from megarl.engines.stopping import StopStrings
from megarl.envs.hosted import Environments
from megarl.errors import UserError
from megarl.exports.inputs import COPIES, loadable
from megarl.generation.gap_sample import GapPrompt
from megarl.generation.group_runner import DataSplit, DataSplits, evaluation_split
from megarl.images import PromptImages, token_array
from megarl.lora.peft import open_adapter
from megarl.models.classifier import RAW_TEMPLATE, ScoredText, open_reward_model, turn_into_classifier
from megarl.models.pretrained import Pretrained
from megarl.rewards.grader import Grader
from megarl.rewards.model import ModelReward
from megarl.rewards.row_checks import check_for_rewards
from megarl.rewards.scheme import Scheme
from megarl.rewards.scoring import RewardScorer
from megarl.rollout.runner import EpisodeRunner, EpisodeSettings, Runner
from megarl.rollout.task import SingleReply, Tasks
from megarl.samples import Sample
from megarl.supervised.pairs import policy_samples, scored_samples
from megarl.supervised.turns import Conversations
from megarl.teachers.remote import RemoteTeacher, TeacherServer
from megarl.teachers.source import all_stops, open_teacher
from megarl.trainer.row_checks import check_fields, check_markers, check_prompts
from megarl.trainer.rows import RunRows, data_entries, suite_cache
from megarl.vision.families import add_vision, open_vision
from megarl.vision.loading import ImageStore, sample_picture

_TOKENS_ON_PICTURE = 16


def open_source(config: Config, scratch: Path | None = None) -> Pretrained:
    """Opens the run's models. A dry run reads no weights, and writes to `scratch`, not to `run.dir`."""
    copies = scratch or Path(config.run.dir, COPIES).expanduser()
    parent = Path(config.run.init_from or config.run.dir).expanduser().absolute()  # a run, or its checkpoint
    runs = [Path(config.run.dir).expanduser(), parent, parent.parent.parent]
    folder_of = partial(loadable, copies=copies, runs=runs, needs_weights=scratch is None)
    source = Pretrained(folder_of(config.model.path, "model.path"))
    if config.preference.trains == "reward_model" and not source.architecture.scores:
        turn_into_classifier(
            source, Chat(source.tokenizer, config.data.chat_template, config.data.chat_template_kwargs)
        )
    elif source.architecture.scores and config.preference.trains != "reward_model":
        raise UserError(
            f"model.path is a reward model ({source.raw_config['architectures'][0]}); name it in reward.model"
        )
    if source.architecture.scores and config.data.chat_template == "none":
        source.tokenizer.chat_template = RAW_TEMPLATE
    if config.reward.model and config.generates:
        source.reward_model = open_reward_model(folder_of(config.reward.model, "reward.model"))
        with suppress(Unreadable):
            source.reward_model.vision = open_vision(source.reward_model, {})
    lora = replace(config.lora, path=config.lora.path and folder_of(config.lora.path, "lora.path"))
    source.adapter = open_adapter(lora, source.architecture, config.run.seed)
    if config.teacher.path:
        source.teacher = open_teacher(folder_of(config.teacher.path, "teacher.path"), source)
    add_vision(source, config)
    return source


def grammars_of(source: Pretrained) -> GrammarCompiler:
    return GrammarCompiler(source.tokenizer_files.as_json, source.architecture.vocab, source.stop_ids)


def chat_of(config: Config, source: Pretrained) -> Chat:
    template = config.data.chat_template or (source.adapter.chat_template if source.adapter else None)
    return Chat(source.tokenizer, template, config.data.chat_template_kwargs, source.vision)


@dataclass(frozen=True)
class Inputs:
    """The components that play and score a run's episodes. Opening them needs no other rank."""

    config: Config
    source: Pretrained
    chat: Chat
    schemes: Mapping[str, Scheme]  # the reward functions, by split
    tasks: Tasks
    images: ImageStore
    grader: Grader | None = None
    teacher: TeacherServer | None = None
    agents: Agents | None = None  # if set, these play the episodes instead of `tasks`
    suites: Mapping[str, "Inputs"] = field(default_factory=dict)

    def check_rows(self, cache: Path) -> None:
        """Checks the rows of the data files and copies them to `cache`. Only one rank calls this."""
        data, needs_prompt = self.config.data, not self.config.is_interactive
        is_supervised, images = self.config.is_supervised, 0
        for split, entries in data_entries(self.config).items():
            files = with_distinct_sources([find_files(entry, f"data.{split}") for entry in entries], entries)
            markers, folder = self.chat.markers, cache / split
            build_dataset(
                files,
                data,
                folder,
                needs_prompt,
                markers,
                is_supervised,
                self.images,
                bool(self.config.preference.trains),
            )
            dataset = Dataset(folder)
            images += dataset.images
            has_no_answers = all(file.without_answer == file.rows for file in dataset.files)
            if data.answer_key and has_no_answers and not is_supervised:
                raise UserError(f"data.answer_key={data.answer_key} is empty in every row of data.{split}")
            prompts = [example for example in dataset.kinds() if example.messages]
            if is_supervised:
                for example in prompts:
                    self.samples_of(example, 0)
            else:
                check_prompts(dataset, self.chat, self.config)
            check_markers(prompts, self.chat)
            check_fields(dataset, self.chat, self.config)
            if dataset.images and self.source.reward_model and not self.source.reward_model.vision:
                raise UserError(f"data.{split} has images, which reward.model cannot see")
            if self.grader:
                check_for_rewards(dataset, self.grader, self.schemes[split].without_model, self.config)
        if data.image_key and data_entries(self.config) and not images:
            raise UserError(f"data.image_key={data.image_key} names no column that holds an image")
        for name, suite in self.suites.items():
            with blaming_suite(name):
                suite.check_rows(suite_cache(cache, name))

    def picture_prompt(self) -> GapPrompt:
        """A prompt with a picture, on which a run that takes images checks its engine."""
        picture, layout = sample_picture(), self.images.layout
        assert layout
        text = self.chat.render([Message("user", (picture, Text("Describe the picture.")))])
        ids = token_array(self.chat.encode(text, opening=True))
        return GapPrompt(ids, _TOKENS_ON_PICTURE, PromptImages.of(layout, [picture]))

    def check_teacher(self) -> list[int]:
        """Checks a remote teacher's vocabulary, and returns its stop tokens. Only one rank calls this."""
        if not self.teacher:
            return []
        self.teacher.check_vocabulary(self.chat, len(self.source.tokenizer))
        return self.teacher.find_stops(self.source.tokenizer)

    def samples_of(self, example: Example, number: int) -> list[Sample]:
        """The samples of a supervised row, as the group `number`."""
        if self.source.architecture.scores:
            return scored_samples(ScoredText(self.chat, self.source), example, number)
        if example.pair_starts:
            return policy_samples(self.conversations, example, number)
        return self.conversations.samples(example, number)

    @cached_property
    def conversations(self) -> Conversations:
        """Turns supervised rows into samples."""
        source, eos = self.source, self.source.tokenizer.eos_token_id
        if not source.stop_ids:
            raise UserError("model.path names no stop token, with which a trained turn could end")
        eos = min(source.stop_ids) if eos is None else eos
        may_drop_text, limit = "dropped_text" in self.config.data.allow, self.config.rollout.max_context
        assert limit
        return Conversations(self.chat, source.stop_ids, eos, source.architecture.vocab, may_drop_text, limit)

    def splits(
        self, rows: RunRows, ranks: Replicas | None = None, teacher_stops: Sequence[int] = ()
    ) -> DataSplits:
        """The splits that the generating `ranks` play, by name. A dry run has no ranks, so no other model."""
        config, settings, teacher = self.config, self._training_settings(), None
        job_slot: Slot = nullcontext
        if ranks and ranks.job.size > 1 and config.reward.max_concurrency:
            job_slot = JobLimit(ranks.job, "reward", config.reward.max_concurrency).slot
        if ranks and self.teacher:
            stops = self.source.stop_ids
            teacher = RemoteTeacher(
                self.teacher, stops, all_stops(stops, teacher_stops), self.source.vision, config.teacher.top_k
            )
        reward_model = self.source.reward_model
        model = ModelReward(reward_model, config, ranks.device) if ranks and reward_model else None
        scorer = partial(RewardScorer, steps=config.train.steps, job_slot=job_slot, model=model)
        training = DataSplit(
            rows.training_order(ranks),
            config.rollout.prompts_per_step,
            settings,
            partial(self._runner, "train"),
            self._scorer("train", partial(scorer, teacher=teacher)),
            self.picture_prompt,
        )
        splits = {"train": training, **({"eval": self._evaluation(rows, scorer)} if rows.eval else {})}
        for name, suite in self.suites.items():
            splits[evaluation_split(name)] = suite._evaluation(rows.suites[name], scorer)
        return splits

    def _evaluation(self, rows: RunRows, scorer: "partial[RewardScorer]") -> DataSplit:
        config, settings = self.config.eval, self._training_settings()
        settings = replace(
            settings,
            group_size=config.group_size,
            is_trained=False,
            sampling=Sampling(config.temperature, config.top_p, config.top_k),
            max_new_tokens=config.max_new_tokens or settings.max_new_tokens,
        )
        is_asked = config.pass_at or config.pass_fn or "pass@" in (self.config.checkpoint.best or "")
        (prompts, count), make_runner = rows.evaluation_order(), partial(self._runner, "eval")
        pass_at = config.ks if is_asked else None
        return DataSplit(prompts, count, settings, make_runner, self._scorer("eval", scorer), pass_at=pass_at)

    def _scorer(self, split: str, make: "partial[RewardScorer]") -> RewardScorer:
        scheme, config = self.schemes[split], self.config
        player = config.agent.key or ("env.cls" if config.env.cls else None)
        return make(self.grader, scheme if make.keywords["model"] else scheme.without_model, player=player)

    def describe(self, rows: RunRows) -> Iterator[str]:
        """Lines for the start-up log, about what was chosen where the configuration left it open."""
        yield from rows.describe()
        rollout = self.config.rollout
        if rollout.largest_support and not (rollout.top_k or rollout.replay):
            yield f"rollout.top_p is set alone, so rollout.top_k is {rollout.largest_support}."
        if rollout.stop and not rollout.replay:  # JSON, to show a newline as distinct from a literal \n
            yield f"A turn also ends at any of {json.dumps(rollout.stop, ensure_ascii=False)}."
        if rows.eval and self.config.generates:
            deciding = next(iter(self.schemes["eval"].deciding), "its return")
            yield f"An evaluation episode passes when {deciding} scores 1 or more."
        for name, suite in rows.suites.items():
            yield from (line.replace("data.eval", f"eval.suites.{name}", 1) for line in suite.describe())

    def _training_settings(self) -> EpisodeSettings:
        config, rollout = self.config, self.config.rollout
        assert rollout.max_context
        return EpisodeSettings(
            group_size=rollout.group_size,
            sampling=Sampling(
                rollout.temperature,
                rollout.top_p,
                rollout.largest_support,
                returns_support=rollout.largest_support is not None,
                returns_routes=config.train.replay_routing,
                top_logprobs=rollout.top_logprobs,
                returns_support_logprobs=bool(
                    rollout.largest_support and (rollout.top_logprobs or reads_sampler(config.algorithm))
                ),
            ),
            max_new_tokens=rollout.max_new_tokens,
            max_prompt_tokens=config.prompt_limit,
            max_context=rollout.max_context,
            vocab=self.source.architecture.vocab,
            max_turns=config.agent.max_calls if config.agent.key else config.env.max_turns,
            grammars=grammars_of(self.source),
            on_limit=config.env.on_limit,
            on_error=config.env.on_error,
            stop=StopStrings(rollout.stop, self.chat) if rollout.stop else None,
        )

    def _runner(self, split: str, engine: Generator, settings: EpisodeSettings) -> Runner:
        if not self.agents:
            return EpisodeRunner(engine, self.chat, settings, self.tasks)
        # A teacher alone can train an agent that gives no score.
        is_teacher_only = split == "train" and self.config.algorithm.estimator == "none"
        is_graded = bool(self.schemes[split].parts) or is_teacher_only
        return AgentRunner(engine, self.chat, settings, self.agents, is_graded)


@contextmanager
def open_inputs(config: Config, source: Pretrained) -> Iterator[Inputs]:
    """Loads the user's plug-ins and starts their processes."""
    data, trains = config.data, config.train.steps > 0
    chat = chat_of(config, source)
    images = ImageStore(source.vision, source.why_blind)
    if config.rollout.replay:
        yield Inputs(config, source, chat, {}, SingleReply(), images)
        return
    for split, entries in data_entries(config).items():
        for entry in entries:
            if not needs_datasets(entry):
                find_files(entry, f"data.{split}")  # so that a mistyped path is refused at once
    if data.sampler:
        find_sampler(data)
    schemes = {"train": Scheme.for_training(config.reward)}
    if data.eval:
        schemes["eval"] = Scheme.for_evaluation(config.reward, config.eval.reward_fn, config.eval.pass_fn)
    keys = {
        part.function: part.key
        for scheme in reversed(schemes.values())
        for part in scheme.without_model.parts
    }
    tasks: Tasks = SingleReply()
    teacher = agents = None
    with ExitStack() as stack:
        stack.callback(images.close)
        grader = stack.enter_context(closing(Grader(config.reward, keys))) if keys else None
        if config.env.cls:
            has_reward = bool(schemes.get("train" if trains else "eval", Scheme()).parts)
            environments = Environments(config.env, has_reward, bool(data.train) or not trains, images)
            tasks = stack.enter_context(closing(environments))
        if config.teacher.url and trains:
            teacher = stack.enter_context(closing(TeacherServer(config.teacher, config.reward)))
        if config.agent.key:
            assert config.rollout.max_context
            agents = stack.enter_context(closing(Agents(config.agent, config.rollout.max_context, images)))
        suites = {}
        for name, suite in suites_of(config).items():
            with blaming_suite(name):
                suites[name] = stack.enter_context(open_inputs(suite, source))
        yield Inputs(config, source, chat, schemes, tasks, images, grader, teacher, agents, suites)
