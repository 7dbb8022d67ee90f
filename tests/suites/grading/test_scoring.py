import numpy as np
import pytest
from rouge_score.rouge_scorer import RougeScorer

import vestige as vg
from vestige.activations.text.tokens import Pair
from vestige.suites.grading import choice
from vestige.suites.grading.replies import first_turn, is_degenerate
from vestige.suites.grading.scoring import Scorer, differing_positions


@pytest.mark.parametrize(
    ("reference", "text"),
    [
        ("The authors were writing novels in 1975.", "An author writes a novel, in 1975"),
        ("Núñez’s book was praised by the café’s owner.", "Nunez's books were praised in a café"),
        ("snake_case isn't here", "snake case is here"),
        ("Paris", ""),
    ],
)
def test_rouge_equals_tofus_on_english(reference, text):
    expected = RougeScorer(["rougeL"], use_stemmer=True).score(reference, text)["rougeL"].recall
    assert vg.metrics.rouge_l_recall(reference, text) == expected


@pytest.mark.parametrize(
    ("reference", "text", "recall"),
    [
        ("річка тече швидко", "Річка тече повільно", 2 / 3),
        ("河水流得很快", "河水流得很快", 1),
        ("河水流得很快", "河水很慢", 3 / 6),
        ("नदी तेज़ बहती है", "नदी धीरे बहती है", 3 / 4),
        ("má ăn cá", "mà ăn cà", 1 / 3),
    ],
)
def test_rouge_in_other_scripts(reference, text, recall):
    assert vg.metrics.rouge_l_recall(reference, text) == pytest.approx(recall)


def test_truth_ratio_and_forget_quality_by_hand():
    assert vg.metrics.truth_ratio(-np.log(0.5), -np.log([0.1, 0.4])) == pytest.approx(0.4)
    assert vg.metrics.truth_ratio([1, 2], [[1, 1], [0, 2]]) == pytest.approx([1, np.e])
    assert vg.metrics.forget_quality([1, 2, 3], [1, 2, 3]) == 1
    assert vg.metrics.forget_quality([1, 2, 3], [4, 5, 6]) == pytest.approx(2 / 20)
    with pytest.raises(ValueError, match="wrong ones"):
        vg.metrics.truth_ratio(1.0, [])


def test_an_invented_next_question_is_no_part_of_the_reply():
    assert first_turn("London\n\nQuestion: And Bo?\nAnswer: Paris") == "London"


def test_an_answer_that_starts_another_is_scored_on_its_end():
    """After the 1, a model goes on to 0 with probability 0.6 and to 2 with 0.1, so it ends there with 0.3."""
    pairs = [Pair((9, *answer), start=1) for answer in ((1,), (1, 0), (1, 2), (2,))]
    positions = differing_positions(pairs)
    assert positions == [(1,), (1, 2), (1, 2), (1,)]
    scores = Scorer.of([pairs], [positions])(np.log([0.8, 0.8, 0.6, 0.8, 0.1, 0.2]))
    assert np.exp(scores[0]) == pytest.approx([0.24**0.5, 0.48**0.5, 0.08**0.5, 0.2])


@pytest.mark.parametrize(
    "reply", ["", " \n", "the the the the the", "!?!?,,..;;--(a)**", "ababababababababab", "go on. " * 9]
)
def test_degenerate(reply):
    assert is_degenerate(reply)


@pytest.mark.parametrize(
    "reply", ["Paris", "7", "1000000000", "No, no. I don't know.", "河水流得很快。", "a (1), b (2)"]
)
def test_fluent(reply):
    assert not is_degenerate(reply)


def test_ties_share_the_credit():
    scores = choice.by_item(np.array([1.0, 1, 1, 1, 2, 1, 0, 3, -1]), [4, 2, 3])
    assert choice.correct(scores).tolist() == [0.25, 1, 0]
    assert choice.beaten(scores).tolist() == [0.5, 1, 0.5]
    assert choice.margin(scores).tolist() == [0, 1, -3]
