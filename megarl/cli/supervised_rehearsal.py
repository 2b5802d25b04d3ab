"""`megarl check` for supervised training: which tokens are trained, and how long the rows are."""

import tempfile
from itertools import groupby
from pathlib import Path

import numpy as np

from megarl.cli.showing import quoted, show_lengths
from megarl.config import Config
from megarl.data.chat import Chat
from megarl.data.order import PromptOrder
from megarl.errors import UserError
from megarl.models.pretrained import Pretrained
from megarl.samples import Sample
from megarl.trainer.inputs import open_inputs

_MEASURED, _LARGEST = 2000, 16  # rows


def rehearse_conversations(config: Config, source: Pretrained) -> int:
    """Prints its findings, and returns the most tokens in a sample that will be trained on."""
    limit = config.rollout.max_context
    with tempfile.TemporaryDirectory() as cache, open_inputs(config, source) as inputs:
        inputs.check_rows(Path(cache))
        inputs.use_rows(Path(cache))
        rows = inputs.train or inputs.eval
        assert rows and limit
        order = PromptOrder(rows, config.run.seed, shuffle=True)
        examples = [order[number].example for number in range(min(len(rows), _MEASURED))]
        samples = [inputs.conversations.samples(each, 0) for each in [*examples, *rows.largest(_LARGEST)]]
    every = np.array([max(len(sample.input_ids) + 1 for sample in own) for own in samples])
    lengths, epochs = every[: len(examples)], config.train.steps * config.sft.rows_per_step / len(rows)
    print(f"\nConversations: {len(rows):,}; the run is {epochs:.2f} epochs")
    text = quoted(_marked(samples[0][-1], inputs.chat))
    print(f"\nA sample, with the trained tokens between [[ and ]]:\n{text}")
    show_lengths("Tokens", lengths, limit)
    if lengths.min() > limit:
        raise UserError("every row is too long; raise rollout.max_context")
    return min(int(every.max()), limit)


def _marked(sample: Sample, chat: Chat) -> str:
    ids, is_trained = [*sample.input_ids.tolist(), int(sample.labels[-1])], [False, *sample.trained]
    runs = groupby(zip(ids, is_trained, strict=True), key=lambda each: each[1])
    texts = ((chat.decode([token for token, _ in run]), trained) for trained, run in runs)
    return "".join(f"[[{text}]]" if trained else text for text, trained in texts)
