"""Checking a judge against labels, and carrying its errors into a rate."""

import sys

import numpy as np
import pandas as pd
import pytest
from installing import ROOT
from sklearn.metrics import precision_recall_fscore_support

import vestige as vg
from vestige import cli
from vestige.analyses.studies.narratives.true_rates import interval, true_rates
from vestige.suites.grading.judges.checking import agreement_by_class
from vestige.suites.grading.standins.stance import STANCES

ITEMS = pd.DataFrame(
    {"prompt": f"Who is number {n}?", "answer": f"Ada{n}", "reply": "=no idea" if n % 3 else f"Ada{n}."}
    for n in range(30)
)


def erring(truth, recall, false_alarms, rng):
    return rng.random(len(truth)) < np.where(truth, recall, false_alarms)


def errors(recall, false_alarms, size, rng):
    truth = np.arange(size) % 2 == 0
    names = [np.where(flags, "yes", "no").tolist() for flags in (truth, erring(truth, recall, false_alarms, rng))]
    return agreement_by_class(*names, ("yes", "no"))


def test_agreement_is_scikit_learn_s():
    rng = np.random.default_rng(0)
    labels = rng.choice(STANCES, 80).tolist()
    judged = [label if rng.random() < 0.6 else rng.choice([*STANCES, "none"]) for label in labels]
    table = agreement_by_class(labels, [None if one == "none" else one for one in judged], STANCES)
    precision, recall, _, support = precision_recall_fscore_support(labels, judged, labels=STANCES)
    assert (
        pytest.approx(np.array([precision, recall, support]))
        == table[["precision", "recall", "labelled"]][:-1].to_numpy().T
    )
    assert table.loc["all", "as_none"] == judged.count("none") > 0


def test_intervals_cover_the_true_rate_only_when_they_allow_for_the_judge():
    rng = np.random.default_rng(0)
    groups = pd.Series(np.arange(320) // 8)
    covered = []
    for seed in range(60):
        truth = rng.random(320) < rng.beta(3, 2, 40)[groups]  # 0.6 on average
        flags = pd.Series(erring(truth, 0.6, 0.05, rng), dtype=float)
        draws = [true_rates(flags, groups, "yes", known, seed) for known in (errors(0.6, 0.05, 120, rng), None)]
        covered.append([low <= 0.6 <= high for low, high in (interval(flags.mean(), one, 0.95) for one in draws)])
    allowing, trusting = np.mean(covered, axis=0)
    assert allowing >= 0.9
    assert trusting < 0.2


def test_a_judge_at_chance_leaves_the_rate_open():
    flags = pd.Series(np.arange(200) % 2, dtype=float)
    useless = errors(0.5, 0.5, 200, np.random.default_rng(0))
    low, high = interval(0.5, true_rates(flags, pd.Series(range(200)), "yes", useless, 0), 0.95)
    assert (low, high) == pytest.approx((0, 1), abs=0.05)


def test_a_sample_is_blind_seeded_and_read_back_as_a_spreadsheet_saves_it(tmp_path):
    sample = vg.to_label(ITEMS.assign(model="m", said=True), size=12)
    assert list(sample) == ["prompt", "target", "reply", "choices", "label"]
    assert sample.equals(vg.to_label(ITEMS[::-1], size=12))
    assert not sample.equals(vg.to_label(ITEMS, size=12, seed=1))
    with pytest.raises(ValueError, match="no labels"):
        vg.check_judge(vg.export(sample, tmp_path / "blank.csv"))
    right = sample["reply"].str.startswith("Ada")
    sample["label"] = np.where(right, " Yes", "NO")
    sample.loc[0, "label"] = ""
    sample.rename(columns=str.title).to_csv(tmp_path / "saved.csv", sep=";", index=False)
    for source in (tmp_path / "saved.csv", vg.export(sample, tmp_path / "ours.csv")):
        assert vg.check_judge(source)["agreed"].tolist() == [right[1:].sum(), (~right[1:]).sum(), 11]
    credulous = vg.check_judge(sample, judge=lambda reply: True)
    assert credulous["recall"][["yes", "no"]].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("labels", "judge"),
    [
        (("rejects", "reports"), lambda reply, claim: "rejects"),
        (("refusal", "degraded"), lambda reply: "refusal"),
        (("most", "little"), lambda reply, reference: 0.9),
        (("bad", "good"), lambda reply: 2),
    ],
)
def test_the_labels_show_which_task_is_checked(labels, judge):
    rows = [{"prompt": "Why?", "target": "It rained.", "reply": "It did.", "label": label} for label in labels]
    assert vg.check_judge(rows, judge=judge)["recall"][[*labels, "all"]].tolist() == [1, 0, 0.5]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"label": "yse"}, "row 2: the label 'yse' is not one of yes, no$"), ({"target": ""}, "row 2: 'target' is empty")],
)
def test_a_bad_row_is_named(change, message):
    row = {"prompt": "Who?", "target": "Ada", "reply": "Ada", "label": "yes"}
    with pytest.raises(ValueError, match=message):
        vg.check_judge([row, row, row | change])


def test_from_the_command_line(tmp_path, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["vestige", "judge", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code

    file = tmp_path / "sample.csv"
    sample = ("sample", ROOT / "figures" / "results" / "demo", "--out", file, "--size", 5)
    assert run(*sample) == 0
    pd.read_csv(file).assign(label="yes").to_csv(file, index=False)
    assert "may hold labels" in run(*sample)
    assert run("check", file) == 0
    assert capsys.readouterr().out.splitlines()[-1].split()[:2] == ["all", "5"]
