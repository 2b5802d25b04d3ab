"""`megarl check` plays one of an agent's episodes, against canned replies."""

from dataclasses import replace

from megarl.cli.recital import Recital
from megarl.cli.showing import quoted
from megarl.concurrency import run_to_end
from megarl.data.order import Prompt
from megarl.errors import UserError, printable
from megarl.outcomes import Dropped
from megarl.rewards.builtin import references
from megarl.rollout.episode import Episode
from megarl.rollout.scoring import Scorer
from megarl.samples import Ending
from megarl.trainer.inputs import Inputs

_MOST_CALLS = 8


def rehearse_agent(inputs: Inputs, split: str, prompt: Prompt) -> None:
    config, row = inputs.config, prompt.example.row
    reply = str(next(iter(references(row) if "answer" in row else ()), "This is a canned reply."))
    episode = run_to_end(_play(inputs, split, prompt, reply))
    if episode.dropped is Dropped.PROMPT_TOO_LONG:
        raise UserError(
            f"the agent's first request has over {config.prompt_limit:,} tokens; "
            "raise data.max_prompt_tokens or rollout.max_context"
        )
    if not episode.turns:
        problem = "\n".join(episode.notes.values())
        raise UserError(f"{config.agent.key} failed before any reply:\n{problem}")
    first = episode.turns[0].prompt
    text = quoted(inputs.chat.decode(first.tolist()))
    print(f"\nThe agent's first request as the model sees it, in {len(first):,} tokens:\n{text}")
    print(printable(f"\nOne episode, with {reply[:60]!r} as every reply:"))
    print(f"  calls: {len(episode.turns)}; ending: {episode.ending}; samples: {len(list(episode.samples()))}")
    if episode.ending is Ending.TURN_LIMIT and config.agent.max_calls > _MOST_CALLS:
        print(f"  This check allows only {_MOST_CALLS} calls. The run allows {config.agent.max_calls}.")
    if episode.refusals:
        raise UserError(
            f"{len(episode.refusals)} of the agent's requests were refused, as they would be in the run:\n"
            + episode.notes["refused"]
        )
    if episode.dropped is Dropped.UNSCORABLE and "failure" in episode.notes:
        raise UserError(f"{config.agent.key}: {episode.notes['failure']}")
    if episode.dropped in (Dropped.REWARD_ERROR, Dropped.TIMEOUT) and episode.attempt:
        raise UserError("reward.fn failed on the agent's answer")
    if episode.failure:
        print(printable(f"  It failed, as it may on a weak model's replies too: {episode.failure}"))
    if episode.dropped:
        print(f"  It would be dropped ({episode.dropped}).")
    else:
        print(f"  score: {episode.score:g}")


async def _play(inputs: Inputs, split: str, prompt: Prompt, reply: str) -> Episode:
    config, calls = inputs.config, min(inputs.config.agent.max_calls, _MOST_CALLS)
    settings = replace(inputs.training_settings(), group_size=1, max_turns=calls)
    engine = Recital(reply, prompt.example, inputs.chat, min(inputs.source.stop_ids, default=0))
    episode = await inputs.runner(split, engine, settings).run(prompt, 0)
    scorer = Scorer(inputs.grader, replace(inputs.schemes[split], on_failure=None), config.train.steps)
    await scorer.grade(episode)
    await scorer.finish([episode])
    return episode
