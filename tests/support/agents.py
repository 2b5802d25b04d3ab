"""The agents' endpoint, in front of an engine that says what a test needs a model to say."""

import asyncio
from contextlib import AsyncExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass

import anthropic
import openai
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from megarl.agents.runner import AgentRunner, Agents
from megarl.agents.server import EndpointServer
from megarl.agents.session import Session
from megarl.chat.message import Message
from megarl.chat.template import Chat
from megarl.concurrency import loop_in_background, run_to_end, wait_for
from megarl.config.agent import AgentConfig
from megarl.data.order import Prompt
from megarl.data.rows import Example
from megarl.engines.grammar import GrammarCompiler
from megarl.engines.protocol import Completion, Sampling
from megarl.rewards.scheme import Scheme
from megarl.rewards.scoring import RewardScorer
from megarl.rollout.runner import EpisodeSettings
from megarl.samples import Scoring
from tests.support.simulated import SimulatedRank

TEMPLATE = (
    "{% if tools %}tools:{{ tools | map(attribute='function.name') | join(',') }}</s>{% endif %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>"
    "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
PARAMETERS = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
FUNCTION = {"name": "look", "description": "Looks a word up.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]


def call_text(word):
    """With spacing that no client would write."""
    return f'<tool_call>{{"name":"look",  "arguments":{{ "word":"{word}"}}}}</tool_call>'


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def byte_tokenizer(template=TEMPLATE, stop="</s>"):
    """A token a byte, and one for `ab`, which `Script` never samples. So text tokenised anew differs."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: n for n, token in enumerate([*alphabet, "ab"])}, [("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=stop, chat_template=template
    )


class Script:
    """Gives its replies in order, and then the last one for ever."""

    leaders, lockstep = range(1), False

    def __init__(self, replies, tokenizer, delay=0):
        self.replies, self.tokenizer, self.delay = list(replies), tokenizer, delay
        self.requests, self.sampled = [], []

    def episode(self, episode_id):
        return nullcontext()

    async def interrupt(self, request):
        pass

    async def generate(self, request):
        text = self.replies[min(len(self.requests), len(self.replies) - 1)]
        self.requests.append(request)
        await asyncio.sleep(self.delay)
        whole = [token for character in text for token in self.tokenizer.encode(character)]
        ids, string = [], None
        for token in [*whole, self.tokenizer.eos_token_id][: request.max_new_tokens]:
            ids.append(token)
            if string := request.stop and request.stop.completed(ids, len(ids)):
                break
        self.sampled.append(ids)
        return Completion(ids, [-0.5] * len(ids), bool(string) or len(ids) > len(whole), stop_string=string)


def grammars_for(tokenizer):
    """The vocabulary has three rows of padding."""
    return GrammarCompiler(tokenizer.backend_tokenizer.to_str, len(tokenizer) + 3, [tokenizer.eos_token_id])


def settings_with(**limits):
    usual = dict(max_new_tokens=400, max_prompt_tokens=3000, max_context=4000, vocab=300, max_turns=20)
    usual |= dict(grammars=None)
    return EpisodeSettings(1, Sampling(1.0), **usual | limits)


@dataclass
class Served:
    engine: Script
    session: Session
    endpoint: object
    end_episode: object

    def openai(self, **options):
        return openai.OpenAI(**dict(base_url=self.endpoint.base_url, api_key=self.endpoint.api_key) | options)

    def anthropic(self, **options):
        url = self.endpoint.variables()["ANTHROPIC_BASE_URL"]
        return anthropic.Anthropic(**dict(base_url=url, api_key=self.endpoint.api_key) | options)

    def say(self, *messages, **options):
        completion = self.openai().chat.completions.create(model="m", messages=messages, **options)
        return completion.choices[0].message.model_dump(exclude_none=True)

    def prompts(self):
        return [self.engine.tokenizer.decode(request.prompt) for request in self.engine.requests]

    def samples(self):
        return list(self.session.history.first.samples(0, 0, Scoring()))

    def trained(self):
        """The text of each sample's trained tokens."""
        return [self.engine.tokenizer.decode(each.labels[each.trained]) for each in self.samples()]


@contextmanager
def serving(*replies, tokenizer=None, delay=0, images=None, engine=None, **limits):
    """One episode, whose agent is the test itself."""
    engine = engine or Script(replies, tokenizer or byte_tokenizer(), delay)
    settings = settings_with(grammars=grammars_for(engine.tokenizer), **limits)
    server, episode = EndpointServer("127.0.0.1", settings.max_context, images), AsyncExitStack()
    chat = Chat(engine.tokenizer, image_layout=images and images.layout)

    async def begin():
        session = Session(engine, chat, settings, Prompt(0, Example({}, [], "test"), 0), 0)
        return session, await episode.enter_async_context(server.serving(session, 7))

    with loop_in_background():
        session, endpoint = wait_for(begin())
        try:
            yield Served(engine, session, endpoint, lambda: wait_for(episode.aclose()))
        finally:
            wait_for(session.close())
            wait_for(server.close())
            assert not session.failure.done(), session.failure.result()


def play(config: AgentConfig, rows=({},), replies=("fine",), has_reward=False, delay=0, **limits):
    """An episode for each row, all at once, in real processes. It raises if they amount to an outage."""
    engine = Script(replies, byte_tokenizer(), delay)
    settings = settings_with(grammars=grammars_for(engine.tokenizer), **limits)
    with closing(Agents(config, settings.max_context)) as agents:
        runner = AgentRunner(engine, Chat(engine.tokenizer), settings, agents, has_reward)

        async def play_all():
            prompts = [
                Prompt(n, Example(row, [Message.of("user", "q")], "test"), n) for n, row in enumerate(rows)
            ]
            episodes = await asyncio.gather(*(runner.run(prompt, 0) for prompt in prompts))
            await asyncio.gather(*map(scorer.grade, episodes))
            await scorer.finish(episodes)
            return episodes

        scorer = RewardScorer(None, Scheme(), player=config.key)
        episodes = run_to_end(play_all())
        scorer.check_outage(SimulatedRank(0, 1, []))
        return episodes
