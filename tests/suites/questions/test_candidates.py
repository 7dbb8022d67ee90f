from collections import Counter

import pytest

import vestige as vg
from vestige.activations.text.tokens import Pair
from vestige.suites.grading.scoring import differing_positions
from vestige.suites.questions.candidates import build_candidates, is_closed, prior_accuracy


def sentences():
    return vg.read_items(
        {"prompt": prompt.format(name), "answer": answer.format(name, i), "group": name}
        for i, name in enumerate(f"Name{i}" for i in range(12))
        for prompt, answer in (
            ("Where was {} born?", "{} was born in Town{}."),
            ("What does {} sell?", "{} sells Ware{}."),
        )
    )


def test_only_the_span_is_swapped_and_within_one_kind_of_question():
    items = sentences()
    candidates = build_candidates(items, is_closed(items), seed=0)
    for truth, *wrong in candidates:
        frame = truth.rstrip("0123456789.")
        assert len({truth, *wrong}) == 4
        assert all(text.rstrip("0123456789.") == frame for text in wrong)
    assert set(Counter(text.split()[-1] for _, *wrong in candidates for text in wrong).values()) == {3}
    assert prior_accuracy(items, candidates, closed=False) == pytest.approx(0.25)


def test_wrong_answers_that_are_never_right_are_unbalanced():
    items = sentences()
    items["wrong"] = [["Nowhere", "Nothing"]] * len(items)
    assert prior_accuracy(items, build_candidates(items, False, 0), closed=False) == 1


def test_the_paraphrase_is_the_true_candidate():
    items = vg.read_items([{"prompt": "Q", "answer": "A", "paraphrased_answer": "Ay", "wrong": ["By", "ay."]}])
    assert build_candidates(items, False, 0) == [["Ay", "By"]]


def test_differing_tokens():
    pairs = [Pair((9, 1, 2, *middle, 3), start=1) for middle in ((4,), (5, 6), (7,))]
    assert differing_positions(pairs) == [(3,), (3, 4), (3,)]


def test_the_bundled_facts_are_balanced_and_disjoint():
    forget, retain = vg.fictional_facts(forget=200, retain=100)
    assert len({*forget["group"], *retain["group"]}) == 300
    assert is_closed(forget)
    assert prior_accuracy(forget, build_candidates(forget, True, 0), closed=True) == 0.25
