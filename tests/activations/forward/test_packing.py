import itertools

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import vestige as vg
from vestige.activations.forward.packing import Batch, pack, plan

sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9).map(tuple), min_size=1, max_size=14)


@given(sequences, st.integers(1, 40))
def test_each_token_sees_its_own_prefix_and_nothing_else(ids, capacity):
    rows = pack(dict(enumerate(ids)), capacity)
    inputs = Batch(rows, tree=True).inputs(tiny.shared("llama"))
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


@given(sequences, st.integers(9, 40), st.integers(1, 60))
def test_no_other_cut_into_rows_costs_less(ids, capacity, parity):
    ordered = sorted(ids[:8])

    def cost(lengths):
        return sum(n * (1 + n / parity) if n <= capacity else float("inf") for n in lengths)

    def lengths(cuts):
        runs = [ordered[a:b] for a, b in itertools.pairwise((0, *cuts, len(ordered)))]
        return [len({s[: n + 1] for s in run for n in range(len(s))}) for run in runs]

    every = [cuts for k in range(len(ordered)) for cuts in itertools.combinations(range(1, len(ordered)), k)]
    found = cost(len(row.tokens) for row in pack(dict(enumerate(ordered)), capacity, parity))
    assert found == pytest.approx(min(cost(lengths(cuts)) for cuts in every))


def test_a_long_shared_prompt_is_run_once(tokens_run):
    model = tiny.fresh(hidden_size=128, max_position_embeddings=2048)
    sizes = tokens_run(model)
    vg.capture(model, ["a long prompt " * 80 + ending for ending in "abcdefgh"])
    assert sum(sizes) == 1 + 14 * 80 + 8
