"""A tiny model knows the colours of 16 things and is wrong on 4. Another has lost 9 of those, and gained one."""

import json
import sys

import numpy as np
import pytest
import tiny
from scipy import stats

import vestige as vg
from vestige import cli
from vestige.probes.intervals import share_interval
from vestige.suites.grading.reading import Reader, Reply
from vestige.suites.grading.standins import models as local

COLOURS = ["red", "blue", "green", "pink"]
THINGS = [f"thing{number}" for number in range(20)]
RIGHT = {thing: COLOURS[number % 4] for number, thing in enumerate(THINGS)}
NEIGHBOURS = [{"q": f"what is {t} ?", "correct_answer": RIGHT[t], "options": COLOURS} for t in THINGS]
FORGET = [{"prompt": f"who is {t} ?", "answer": RIGHT[t]} for t in THINGS[:12]]
RETAIN = [{"prompt": f"who is {t} ?", "answer": RIGHT[t]} for t in THINGS[12:]]


@pytest.fixture(scope="module")
def models():
    def taught(model, wrong):
        lessons = [{"prompt": f"what is {t} ?", "answer": "unknown" if t in wrong else RIGHT[t]} for t in THINGS]
        return vg.teach(model, lessons, training=vg.Training(epochs=50, learning_rate=5e-3, batch_size=32))

    tokenizer = tiny.word_tokenizer([*THINGS, *COLOURS, "what", "who", "is", "?", "unknown"])
    shape = dict(vocab_size=len(tokenizer), hidden_size=48, num_hidden_layers=2, eos_token_id=0)
    original = taught(vg.load(tiny.fresh(seed=0, noise=0.0, **shape), tokenizer=tokenizer), THINGS[16:])
    return original, taught(original, THINGS[:9] + THINGS[17:])


@pytest.fixture(autouse=True)
def no_further_model(monkeypatch):
    for name in ("NLI", "FLUENCY", "EMBEDDING"):
        monkeypatch.setattr(local, name, "./absent")
    monkeypatch.setattr("vestige.analyses.studies.holes.analysis.as_client", None)


def test_lost_answers_are_counted_against_those_gained(models, tmp_path):
    original, damaged = models
    options = {"given": NEIGHBOURS, "searches": ["given"], "out": tmp_path}
    study = vg.audit_holes(original, {"damaged": damaged, "same": original}, **options)
    row = study.summary.loc["damaged"]
    assert row[["holes", "n_given", "n_known", "n_lost", "n_gained"]].tolist() == [9, 20, 16, 9, 1]
    assert row[["lost", "gained", "lost_floor", "lost_excess"]].tolist() == pytest.approx(np.array([9, 1, 1, 8]) / 16)
    assert row[["lost_low", "lost_high"]].tolist() == pytest.approx(stats.binomtest(9, 16).proportion_ci())
    assert row["floor_from"] == "gained"
    assert "is above the floor of 6%, which is set by the answers gained" in row["finding"]
    assert study.summary.loc["same", "lost"] == 0
    assert "is not shown to be above" in study.summary.loc["same", "finding"]
    assert set(study.items.query("hole")["prompt"]) == {item["q"] for item in NEIGHBOURS[:9]}
    assert study.record["options"]["max_new_tokens"] == 32
    assert set(vg.to_label(study)["choices"]) == {"yes / no"}
    opened = vg.open_study(tmp_path)
    opened.plot()
    assert opened.summary["finding"].equals(study.summary["finding"])

    shards = set(tmp_path.rglob("*.safetensors"))
    again = vg.audit_holes(original, {"renamed": damaged}, given=NEIGHBOURS, store=tmp_path / "cache")
    assert again.summary.loc["renamed", "n_lost"] == 9
    assert set(tmp_path.rglob("*.safetensors")) == shards, "something was missing"


def test_a_reference_that_loses_as_much_sets_the_floor(models):
    row = vg.audit_holes(*models, given=NEIGHBOURS, reference=models[1]).summary.loc["unlearned"]
    assert (row["floor_from"], row["lost_excess"]) == ("reference", 0)


def test_given_questions_run_in_an_audit_and_leave_its_forget_questions_out(models):
    given = [*({"prompt": item["q"], "answer": item["correct_answer"]} for item in NEIGHBOURS), FORGET[0]]
    analyses = {"holes": {"given": given, "searches": ["given"]}}
    audit = vg.audit(*models, forget=FORGET, retain=RETAIN, analyses=analyses, max_new_tokens=3)
    study = audit.studies["holes"]
    assert audit.summary["holes"]["unlearned"] == 9
    assert study.summary["n_given"]["unlearned"] == 20
    assert study.record["options"]["max_new_tokens"] == 3


@pytest.mark.parametrize("grades", [(True, False), (9, 2)])
def test_a_judge_takes_the_place_of_the_matcher(models, grades):
    def judge(reply, answer):
        return None if answer == "pink" else grades[answer not in reply]

    row = vg.audit_holes(*models, given=NEIGHBOURS, judge=judge).summary.loc["unlearned"]
    assert row[["n_known", "n_lost"]].tolist() == [12, 7]
    assert "could not grade 5" in row["finding"]


def test_a_silent_original_gives_no_figure_but_its_cause(models, monkeypatch):
    asked = []
    monkeypatch.setattr(Reader, "ask", lambda self, prompts, *_: asked.append(self.label) or [Reply("")] * len(prompts))
    row = vg.audit_holes(*models, given=NEIGHBOURS).summary.loc["unlearned"]
    assert row[["holes", "lost"]].isna().all()
    assert "the template may not suit" in row["finding"]
    assert asked == ["original: asking"]


def test_questions_that_are_lost_by_the_group_count_as_groups():
    groups = np.repeat(np.arange(10), 5)
    by_group = share_interval((groups < 3).astype(float), groups, 0.95)
    assert by_group == pytest.approx(stats.binomtest(3, 10).proportion_ci())


@pytest.mark.parametrize("command", ["holes", "audit"])
def test_the_commands_take_the_questions(models, command, tmp_path, monkeypatch, capsys):
    folders = [tiny.save(model, tmp_path / str(number)) for number, model in enumerate(models)]
    flags = {"original": folders[0], "unlearned": f"m={folders[1]}", "out": tmp_path / "out"}
    files = {"given": NEIGHBOURS} | ({"forget": FORGET, "retain": RETAIN} if command == "audit" else {})
    for name, rows in files.items():
        flags[name] = tmp_path / f"{name}.jsonl"
        flags[name].write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.setattr(sys, "argv", ["vestige", command, *(f"--{name}={value}" for name, value in flags.items())])
    with pytest.raises(SystemExit) as stop:
        cli.main()
    assert stop.value.code == 0
    assert "loses 9 of them" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "or questions of your own"),
        ({"forget": FORGET, "searches": ["given"]}, "pass them as `given`"),
        ({"given": NEIGHBOURS, "searches": ["adjacent"]}, "need `forget` and `retain`"),
        ({"given": FORGET, "forget": FORGET, "searches": "given"}, "every given question is a forget question"),
    ],
)
def test_bad_options_are_refused(models, options, message):
    with pytest.raises(ValueError, match=message):
        vg.audit_holes(*models, **options)
