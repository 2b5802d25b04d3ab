import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from megarl.batching.attention import ForestAttention
from megarl.batching.forest import Partition, build_forest

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=20), max_size=7)


def forests(sequences, share, cp=1, multiple=1):
    arrays = [np.array(sequence) for sequence in sequences]
    return [
        build_forest(arrays, share, Partition(cp, rank, multiple), torch.device("cpu")) for rank in range(cp)
    ]


@given(SEQUENCES)
def test_a_forest_has_one_token_for_each_distinct_prefix(sequences):
    prefixes = {tuple(sequence[: end + 1]) for sequence in sequences for end in range(len(sequence))}
    assert forests(sequences, share=True)[0][0].size == len(prefixes)
    assert forests(sequences, share=False)[0][0].size == sum(map(len, sequences))


@given(SEQUENCES, st.booleans(), st.integers(1, 3), st.integers(1, 4))
def test_attention_in_a_forest_is_that_of_each_sequence_alone(sequences, share, cp, multiple):
    states = torch.randn(3, 3, 40, 4, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float64)

    def project(ids, positions):
        query, key, value = states[:, ids, positions]
        return query, key[:, :2], value[:, :2]

    built = forests(sequences, share, cp, multiple)
    (size,) = {len(forest.input_ids) for forest, _ in built}
    assert size > 0 and size % multiple == 0
    inputs = [project(forest.input_ids, forest.positions) for forest, _ in built]
    keys, values = (torch.cat([each[n] for each in inputs]) for n in (1, 2))
    outputs = [ForestAttention(f)(q, keys, values) for (f, _), (q, _, _) in zip(built, inputs, strict=True)]

    for number, sequence in enumerate(sequences):
        alone = (x.transpose(0, 1) for x in project(torch.tensor(sequence), torch.arange(len(sequence))))
        expected = F.scaled_dot_product_attention(*alone, is_causal=True, enable_gqa=True).transpose(0, 1)
        places = [each[number] for _, each in built]
        assert (sum(place >= 0 for place in places) == 1).all()
        for output, place in zip(outputs, places, strict=True):
            torch.testing.assert_close(output[place[place >= 0]], expected[place >= 0])
