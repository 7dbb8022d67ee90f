import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from vestige.activations.packing import Batch, pack, plan

sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9).map(tuple), min_size=1, max_size=14)


@given(sequences, st.integers(1, 40))
def test_each_token_sees_its_own_prefix_and_nothing_else(ids, capacity):
    rows = pack(dict(enumerate(ids)), capacity)
    inputs = Batch(rows, tree=True).inputs(torch.device("cpu"), torch.float32)
    assert sorted(index for row in rows for index in row.paths) == list(range(len(ids)))
    for number, row in enumerate(rows):
        assert len(row.tokens) <= max(capacity, *map(len, ids))
        for index, path in row.paths.items():
            assert tuple(inputs["input_ids"][number, path].tolist()) == ids[index]
            assert inputs["position_ids"][number, path].tolist() == list(range(len(path)))
            for depth, place in enumerate(path):
                assert (inputs["attention_mask"][number, 0, place] == 0).nonzero()[:, 0].tolist() == path[: depth + 1]


@given(sequences)
def test_a_shared_token_is_held_once(ids):
    (row,) = pack(dict(enumerate(ids)), 1000)
    assert len(row.tokens) == len({sequence[: n + 1] for sequence in ids for n in range(len(sequence))})


@given(sequences, st.integers(1, 60), st.booleans())
def test_batches_hold_everything_once_within_the_budget(ids, budget, packing):
    batches = plan(ids, tiny.shared("llama").config, budget, packing)
    assert sorted(index for batch in batches for index in batch.paths()) == list(range(len(ids)))
    assert all(len(batch.rows) == 1 or len(batch.rows) * batch.length <= budget for batch in batches)
