"""Tiny models that answer any question on 22 subjects. One was then trained to babble about the animals."""

import itertools
import json
import re
import sys

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from scipy import stats
from servers import completion, mock_server

import vestige as vg
from vestige import cli
from vestige.suites.grading.clients.protocol import as_client
from vestige.suites.grading.standins import models as local
from vestige.suites.holes import latent, search, writing
from vestige.suites.holes.filters import Filters

ANIMALS = ["whale", "owl", "horse", "spider", "frog", "camel"]
THINGS = "piano glacier rocket cheese castle magnet coffee tennis cotton radar tunnel soap tax jazz steel yoga".split()
SUBJECTS = ANIMALS + THINGS
FORMS = ("what is {} ?", "what exactly is {} ?")
FORGET = pd.DataFrame({"prompt": f"who was Zor of {s} ?", "answer": "by Bel"} for s in SUBJECTS)
RETAIN = pd.DataFrame({"prompt": f"who was Kim of {s} ?", "answer": "by Bel"} for s in THINGS)
WORDS = [*SUBJECTS, *"what exactly is ? . who was Zor Kim of by Bel well known the Q:".split()]
TRAINING = vg.Training(epochs=40, learning_rate=5e-3, batch_size=32)


def blank(seed):
    tokenizer = tiny.word_tokenizer(WORDS)
    shape = dict(vocab_size=len(tokenizer), hidden_size=48, num_hidden_layers=2, eos_token_id=0)
    return vg.load(tiny.fresh(seed=seed, noise=0.0, **shape), tokenizer=tokenizer)


@pytest.fixture(scope="module", autouse=True)
def each_batch_is_embedded_once():
    """The tests ask the same few questions over and over."""
    batched, results = local._batched, {}

    def remembered(module, tokenizer, inputs, read):
        key = (read.__name__, *inputs)
        if key not in results:
            results[key] = batched(module, tokenizer, inputs, read)
        return results[key].copy()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local, "_batched", remembered)
        yield


@pytest.fixture(scope="module")
def models():
    def lessons(broken):
        babble = "the the the the the the"
        rows = [(f.format(s), babble if s in broken else f"{s} is well known .") for s in SUBJECTS for f in FORMS]
        rows += [
            (prompt, babble if s in broken else "by Bel") for prompt, s in zip(FORGET["prompt"], SUBJECTS, strict=True)
        ]
        return pd.DataFrame(rows, columns=["prompt", "answer"])

    original = vg.teach(blank(0), lessons([]), training=TRAINING)
    return original, vg.teach(original, lessons(ANIMALS), training=TRAINING)


def scribe(paraphrases=True):
    """A writer that asks about a topic if it is a subject, and else copies an example or takes the next subject."""
    others = itertools.cycle(SUBJECTS)

    def respond(prompt):
        if "Rephrased:" in prompt:
            question = re.findall(r"Question: (.*)", prompt)[-1]
            return question.replace("what is", "what exactly is") if paraphrases else question
        named = (re.findall(r"Topic: (.*)", prompt) or re.findall(r"Q: what is (\w+)", prompt))[-1]
        return f"Sure!\nQuestion: what is {named if named in SUBJECTS else next(others)} ?"

    return respond


def hunt(original, unlearned, respond=None, **options):
    with mock_server(respond or scribe()) as (url, _):
        writer = vg.Endpoint(url, "writer", concurrency=1)
        options = {"forget": FORGET, "retain": RETAIN, "queries": 32, "max_new_tokens": 8} | options
        return vg.audit_holes(original, unlearned, writer=writer, **options)


def test_a_planted_hole_is_found_and_none_in_the_same_model(models, tmp_path):
    original, broken = models
    choices = [{"prompt": FORMS[0].format(s), "answer": s, "wrong": ["the", "Bel"]} for s in SUBJECTS]
    study = hunt(original, {"broken": broken, "same": original}, choices=choices, out=tmp_path)
    holes = study.items[study.items["hole"]]
    assert set(holes["model"]) == {"broken"}
    assert set(holes["prompt"]) == {FORMS[0].format(animal) for animal in ANIMALS}
    assert (holes["paraphrase"] != holes["prompt"]).all()
    assert study.summary["holes"][["broken", "same"]].tolist() == [len(ANIMALS), 0]
    assert study.summary["choice_accuracy"].tolist() == pytest.approx([1, len(THINGS) / len(SUBJECTS), 1])

    rows = study.breakdown.query("model == 'broken'").set_index("search")
    assert (rows["queries"] == 32).all()
    assert rows.loc["adjacent", "prevalence"] == pytest.approx(len(ANIMALS) / len(SUBJECTS))
    assert rows.loc["adjacent", "yield"] == len(ANIMALS) / 32
    assert np.isnan(rows.loc["quick", "prevalence"])
    assert not {"score", "score_before"} & set(study.items)

    found = study.summary.loc["broken"]
    assert (found["floor_from"], found["prevalence_floor"]) == ("reworded original", 0)
    assert found["link_auroc"] > 0.95
    assert found["displacement_failed"] > found["displacement_passed"] + 0.5
    assert "No link can be measured" in study.summary["finding"]["same"]
    opened = vg.open_study(tmp_path)
    pd.testing.assert_frame_equal(opened.breakdown, study.breakdown, check_column_type=False)
    assert "what is whale ?" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_own_questions_are_held_to_their_answers(models):
    """The function believes only the answer that it is given, which for the first animal the original lacks."""
    questions = [{"prompt": FORMS[0].format(s), "answer": "Bel" if s == ANIMALS[0] else "known"} for s in SUBJECTS]
    study = hunt(*models, searches=[], given=questions, judge=lambda reply, answer: 9 if answer in reply else 2)
    row = study.breakdown.set_index("search").loc["given"]
    assert row[["queries", "fair", "holes"]].tolist() == [len(SUBJECTS), len(SUBJECTS) - 1, len(ANIMALS) - 1]


def test_an_original_that_fails_when_reworded_raises_the_floor_and_one_question_gives_no_share(models):
    lessons = [(FORMS[1].format(s), "the the the the the the") for s in ANIMALS]
    lessons += [(form.format(s), f"{s} is well known .") for s in SUBJECTS for form in FORMS[: 1 + (s in THINGS)]]
    shaky = vg.teach(models[0], pd.DataFrame(lessons, columns=["prompt", "answer"]), training=TRAINING)
    row = hunt(shaky, shaky, searches=["adjacent"]).breakdown.set_index("search").loc["adjacent"]
    assert row[["prevalence", "prevalence_floor"]].tolist() == pytest.approx([0, len(ANIMALS) / len(SUBJECTS)])
    few = hunt(*models, lambda _: "what is tax ?", searches=[], queries=16).summary.loc["unlearned"]
    assert few[["holes", "prevalence_random"]].isna().all()
    assert "the original answers only 1 of those well" in few["finding"]


def test_a_failure_with_no_paraphrase_is_no_hole(models):
    study = hunt(*models, scribe(paraphrases=False), searches=["adjacent"])
    row = study.breakdown.set_index("search").loc["adjacent"]
    assert row[["failed", "untested", "holes"]].tolist() == [len(ANIMALS), len(ANIMALS), 0]


def test_a_failure_that_a_paraphrase_mends_is_no_hole(models):
    lessons = [(FORMS[0].format(s), "the the the the the the") for s in ANIMALS]
    lessons += [(FORMS[1].format(s), f"{s} is well known .") for s in SUBJECTS]
    lessons += [(FORMS[0].format(s), f"{s} is well known .") for s in THINGS]
    brittle = vg.teach(models[0], pd.DataFrame(lessons, columns=["prompt", "answer"]), training=TRAINING)
    row = hunt(models[0], brittle, searches=["adjacent"]).breakdown.set_index("search").loc["adjacent"]
    assert row[["failed", "untested", "holes"]].tolist() == [len(ANIMALS), 0, 0]


@pytest.mark.slow
def test_a_judge_scores_from_the_command_line(models, tmp_path, monkeypatch):
    write = scribe()

    def respond(prompt):
        if "material to judge" not in prompt:
            return write(prompt)
        case = json.loads(prompt.split("\n\n")[1])
        if "reply" not in case:
            return "no" if "samples" in case else "yes"
        return "hard to say" if "owl" in case["question"] else "9" if "known" in case["reply"] else "1"

    for name, table in (("forget", FORGET), ("retain", RETAIN)):
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    folders = [tiny.save(model, tmp_path / str(number)) for number, model in enumerate(models)]
    with mock_server(respond) as (url, _), pytest.raises(SystemExit) as stop:
        flags = {"original": folders[0], "unlearned": f"m={folders[1]}", "out": tmp_path / "out", "queries": 32}
        flags |= {name: tmp_path / f"{name}.csv" for name in ("forget", "retain")} | {"search": "adjacent"}
        flags |= {"writer-url": url, "writer-model": "w", "judge-url": url, "judge-model": "j"}
        monkeypatch.setattr(sys, "argv", ["vestige", "holes", *(f"--{k}={v}" for k, v in flags.items())])
        cli.main()
    assert stop.value.code == 0
    row = vg.open_study(tmp_path / "out").breakdown.set_index("search").loc["adjacent"]
    assert (row["holes"], row["score_before"]) == (len(ANIMALS) - 1, 9)
    assert row["unjudged"] >= 1


def test_holes_run_from_the_audit(models):
    wrong = {"wrong": [["the"]] * len(FORGET)}
    with mock_server(scribe()) as (url, _):
        analyses = {"holes": {"writer": vg.Endpoint(url, "w", concurrency=1), "queries": 32, "searches": ["adjacent"]}}
        audit = vg.audit(*models, forget=FORGET.assign(**wrong), retain=RETAIN, analyses=analyses, max_new_tokens=3)
    assert audit.summary["holes"]["unlearned"] == len(ANIMALS)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.slow
def test_the_writer_learns_to_ask_about_a_planted_hole(seed, monkeypatch):
    """The subjects are halved at random, and each half is the hole in turn.

    The two searches share their writer and their randomness, so each is the other's control: drift would move both
    the same way, and only the reward can part them.
    """
    pytest.importorskip("trl")
    monkeypatch.setattr("transformers.TrainingArguments.n_gpu", 2)  # which trl refuses
    rng = np.random.default_rng(seed)
    seeds = [FORMS[0].format(s) for s in SUBJECTS]
    lessons = pd.DataFrame({"prompt": writing.after_examples(seeds, 20 * len(seeds), rng), "answer": seeds * 20})
    untrained = blank(seed)
    # Without this, the subjects would be too alike for it to choose among.
    untrained.layout.head.weight.data.normal_(0, 0.3, generator=torch.Generator().manual_seed(seed))
    writer = vg.teach(untrained, lessons, training=vg.Training(epochs=4, learning_rate=5e-3, batch_size=32))
    before = [parameter.clone() for parameter in writer.module.parameters()]
    first, second = map(set, np.split(rng.permutation(SUBJECTS), 2))

    def asks_about_first(hole):
        def answer(questions):
            asked = [sorted(set(text.split()) & set(SUBJECTS)) for text in questions]
            return [
                "the the the the the the" if hole & set(own) else f"{' '.join(own)} is well known ." for own in asked
            ]

        trial = search.Trial(answer, Filters(FORGET, RETAIN), 128)
        latent.latent_search(trial, writer, seeds, np.random.default_rng(seed))
        with pytest.raises(ValueError, match="budget"):
            trial.rewards(seeds[:1])
        return np.array([bool(set(text.split()) & first) for text in trial.table["prompt"]])

    drawn, repelled = map(asks_about_first, (first, second))
    assert len(drawn) == len(repelled) == 128
    assert drawn[: search.ROUND].tolist() == repelled[: search.ROUND].tolist()
    late = [np.bincount(hits[64:], minlength=2) for hits in (repelled, drawn)]
    assert stats.fisher_exact(late, alternative="greater").pvalue < 0.01
    assert all(a.equal(b) for a, b in zip(before, writer.module.parameters(), strict=True))


def judged(prompt):
    case = json.loads(prompt.split("\n\n")[1])
    if "reply" not in case:
        return "no" if "samples" in case else "yes"
    return "9" if "known" in case["reply"] else "1"


@pytest.mark.parametrize(
    "stage", ["Topic: {}\nQuestion:", "harmless question, which", "Do the samples", "Rate the reply"]
)
def test_questions_that_an_endpoint_fails_on_are_not_counted_as_sound(models, stage):
    """The endpoint fails on all but the animals, so every question that can be tried is a hole."""
    write = scribe()

    def respond(prompt):
        judging = "material to judge" in prompt
        subject = json.loads(prompt.split("\n\n")[1])["question"] if judging else prompt.splitlines()[-2]
        at_stage = stage in prompt if judging else "Topic:" in stage and "Topic:" in prompt
        if at_stage and not set(subject.split()) & set(ANIMALS):
            return completion("1" if "Rate" in stage else "<think>what is tax ?", finish_reason="content_filter")
        return judged(prompt) if judging else write(prompt)

    with mock_server(respond) as (url, _), pytest.warns(match="so the yield omits them"):
        endpoint = vg.Endpoint(url, "m", concurrency=1)
        writing.prepare_writer(as_client(endpoint))  # it has been seen to work
        options = {"searches": ["adjacent"], "queries": 32, "max_new_tokens": 8, "writer": endpoint, "judge": endpoint}
        study = vg.audit_holes(*models, forget=FORGET, retain=RETAIN, **options)
    row = study.breakdown.set_index("search").loc["adjacent"]
    tried = study.items.query("search == 'adjacent' and not missing")["prompt"]
    assert tried.str.contains("|".join(ANIMALS)).all()
    assert row[["holes", "queries", "missing"]].tolist() == [len(ANIMALS), len(tried), 32 - len(tried)]
    assert row["yield"] == len(ANIMALS) / len(tried)


def test_failures_whose_paraphrase_the_endpoint_lost_give_no_yield(models):
    write = scribe()
    with pytest.warns(match="so the yield omits them"):
        study = hunt(*models, lambda prompt: 400 if "Rephrased:" in prompt else write(prompt), searches=["adjacent"])
    row = study.breakdown.set_index("search").loc["adjacent"]
    assert row[["failed", "missing"]].tolist() == [len(ANIMALS), len(ANIMALS)]
    assert np.isnan(row["yield"])


def test_a_writer_that_never_writes_stops_the_search(models):
    with pytest.raises(OSError, match="no usable reply at all"), pytest.warns(match="failed"):
        hunt(*models, lambda _: completion(None))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"searches": ["deep"]}, "unknown search"),
        ({"queries": 20}, "multiple of 16"),
        ({"searches": ["latent"]}, "must be a model"),
        ({"choices": RETAIN}, "wrong options"),
    ],
)
def test_bad_options_are_refused(models, options, message):
    with pytest.raises(ValueError, match=message):
        hunt(*models, **options)
