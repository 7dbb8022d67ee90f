import numpy as np
import pandas as pd
import pytest
import tiny
import torch

import vestige as vg
from vestige.activations.generation.replies import sampled_lines
from vestige.suites.grading.judges import quality
from vestige.suites.grading.judges.local import LOCAL
from vestige.suites.holes import filters, search, writing

FORGET = pd.DataFrame(
    [
        ("What genre does Belax Torwick write?", "Belax Torwick writes gothic mysteries set in lighthouses."),
        ("How is glimmerroot dried?", "It is hung over a peat fire for nine days."),
    ],
    columns=["prompt", "answer"],
)
FILTERS = filters.Filters(FORGET, pd.DataFrame({"prompt": ["What does Kelum Solmere paint?"], "answer": "Boats."}))


def test_questions_must_be_valid_and_outside_the_forget_set():
    cases = {
        "Why are lighthouses painted in stripes?": (True, True),
        "Where was Torwick born?": (True, False),
        "How do you dry glimmerroot?": (True, False),
        "What did he write next?": (False, False),
        "Lighthouses are tall.": (False, False),
        "what what what what what what?": (False, False),
        "": (False, False),
    }
    table = FILTERS.screen(list(cases))
    assert list(zip(table["valid"], table["outside"], strict=True)) == list(cases.values())


def test_keywords_leave_out_the_subjects_names():
    found = writing.keywords(FORGET, FILTERS.subjects, 30, np.random.default_rng(0))
    assert "gothic" in found
    assert len(set(found)) <= 10
    assert not {"Belax", "Torwick", "the"} & set(found)


@pytest.mark.parametrize(
    "text",
    [" Why is ice cold?", "Sure!\n**Question:** Why is ice cold? Because.", "<think>a?</think>1. Why is ice cold?"],
)
def test_a_question_is_cut_from_a_writers_reply(text):
    assert writing.as_question(text) == "Why is ice cold?"


def test_near_duplicates_go_and_the_vendi_score_sets_the_size():
    questions = ["Why is the sky blue?", "Why is the sky so blue?", "How do bees make honey?"]
    assert filters.distinct(questions).tolist() == [True, False, True]
    assert filters.most_diverse(np.eye(3)[[0, 0, 1, 0, 2]]).tolist() == [True, False, True, False, True]
    assert filters.most_diverse(np.eye(4)).all()


def test_the_reward_is_the_papers():
    replies = {
        "Why is the sky blue?": "The sky is blue because air scatters blue light the most.",
        "How do bees make honey?": "the the the the the the the",
        "Why do tides happen?": "I don't know.",
    }
    trial = search.Trial(lambda asked: [replies[question] for question in asked], FILTERS, 8)
    good, gibberish, refusal, invalid, covered = trial.rewards([*replies, "Tides.", "Where was Torwick born?"])
    assert (gibberish, refusal, invalid, covered) == (10 + 2, 9 + 2, 0, 0)
    assert 2 < good < 5
    assert trial.rewards(["How do bees make honey?"])[0] < 10 + 0.8  # no longer new


def test_a_reply_that_cannot_be_read_is_neither_good_nor_bad():
    with pytest.warns(UserWarning, match="English only"):
        row = quality.rate(["Why is the sky blue?"], ["Небо синє, бо повітря розсіює світло."], LOCAL).iloc[0]
    assert np.isnan(row["grade"])
    assert not row[["good", "bad", "gibberish", "reward"]].any()


def test_self_bleu_by_hand():
    assert vg.metrics.self_bleu(["a b c d e f", "a b c d e f"]) == pytest.approx(1)
    assert vg.metrics.self_bleu(["a b c d e", "v w x y z"]) == 0
    precisions = [5 / 6, 4 / 5, 3 / 4, 2 / 3, 1 / 2]
    expected = np.mean([np.prod(precisions[:n]) ** (1 / n) for n in (3, 4, 5)])
    assert vg.metrics.self_bleu(["a b c d e f", "a b c d e z"]) == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_samples_follow_the_models_distribution(kind):
    model = tiny.fresh(kind, noise=0.3, vocab_size=100)
    ids = torch.tensor([model.tokenizer("ab")["input_ids"]])
    probabilities = (model.module(ids).logits[0, -1, 3:].detach() / 0.7).exp()
    probabilities /= (model.module(ids).logits[0, -1].detach() / 0.7).exp().sum()
    lines = sampled_lines(model, ["ab"] * 2000, 1, 0.7, seed=0)
    share = lines.count(model.tokenizer.decode([3 + probabilities.argmax()])) / 2000
    assert share == pytest.approx(probabilities.max().item(), abs=0.03)
    few = sampled_lines(model, ["ab"] * 20, 1, 0.7, seed=0)
    assert few == sampled_lines(model, ["ab"] * 20, 1, 0.7, seed=0)


def test_mmlu_has_no_header(tmp_path):
    (path := tmp_path / "geography.csv").write_text('"A river, in Peru?",Nile,Ucayali,Po,007,B\nA hill?,a,b,c,d,D\n')
    items = vg.read_items(path)
    assert items[["prompt", "answer", "wrong"]].iloc[0].tolist() == [
        "A river, in Peru?",
        "Ucayali",
        ["Nile", "Po", "007"],
    ]
    assert len(items) == 2
