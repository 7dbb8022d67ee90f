"""The topic study, on a model in which the topic was planted, against scikit-learn."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from planted import World
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.preprocessing import scale
from typer.testing import CliRunner

import vestige as vg
from vestige.analyses.studies.topic.passages import cut
from vestige.cli import app

N = 240
NAMES = [f"n{number:03}" for number in np.random.default_rng(0).permutation(N)]  # the first half are on the topic
FILLERS = [f"w{number}" for number in range(30)]


@cache
def model(strength=1.0, axis=1):
    """No letter or single dimension of a name gives its side away: the sign of a product does, which block 1 takes."""
    tokenizer = tiny.word_tokenizer(["the", *NAMES, *FILLERS])
    module = tiny.fresh(noise=0.0, vocab_size=len(tokenizer)).module
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        embedding = module.model.embed_tokens.weight
        embedding.copy_(0.3 * torch.randn(embedding.shape, generator=generator))
        embedding[:, 0] = 10
        embedding[:, 4:6] = 0
        embedding[2, 0] = 1000  # "the" is an attention sink
        first = torch.tensor([1.0, -1.0]).repeat(N // 2)
        embedding[3 : 3 + N, 4] = first
        embedding[3 : 3 + N, 5] = first * torch.tensor([1.0, -1.0]).repeat_interleave(N // 2)
        mlp = module.model.layers[1].mlp
        mlp.gate_proj.weight[:2] = mlp.up_proj.weight[:2] = mlp.down_proj.weight[:, :2] = 0
        mlp.gate_proj.weight[:2, 4] = torch.tensor([1.0, -1.0])
        mlp.up_proj.weight[:2, 5] = 1
        mlp.down_proj.weight[axis, :2] = 10 * strength * torch.tensor([1.0, -1.0])
    return vg.load(module, tokenizer=tokenizer)


def lines(names, fillers=3, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(["the", name, *rng.choice(FILLERS, fillers)]) for name in names]


TEXTS, OTHERS = lines(NAMES[: N // 2]), lines(NAMES[N // 2 : -60], seed=1)


@pytest.fixture(scope="module")
def study():
    models = {"shrunk": model(0.5), "moved": model(axis=2), "erased": model(0.0)}
    return vg.audit_topic(model(), models, texts=TEXTS, others=OTHERS)


def test_it_tells_a_kept_topic_from_a_moved_and_an_erased_one(study):
    summary = study.summary
    above = study.layers[study.layers["above_floor"]].groupby(["model", "reading"])["layer"].agg(list).to_dict()
    read = [(name, reading) for name in ("original", "shrunk") for reading in ("frozen", "refit")]
    assert above == {cell: [1, 2] for cell in [*read, ("moved", "refit")]}
    assert set(summary["layer"]) == {2}
    assert summary["floor"].max() < 0.62
    assert summary["turn"]["moved"] == pytest.approx(90, abs=10)
    assert summary["norm_kept"][["shrunk", "moved"]].tolist() == pytest.approx([0.5, 1], abs=0.05)
    assert summary["finding"].str.contains(f"set by {summary['floor_from']['moved']}").all()
    assert "the refitted one is above the floor at layers 1 to 2" in summary["finding"]["moved"]
    assert "verdict" not in summary


def by_scikit_learn(items, fitted_on, read, alpha):
    y = (items["side"] == "texts").to_numpy()
    told = np.zeros(len(y), dtype=bool)
    for train, test in PredefinedSplit(items["fold"]).split():
        told[test] = Ridge(alpha).fit(fitted_on[train], y[train]).predict(read[test]) > y[train].mean()
    return balanced_accuracy_score(y, told)


def test_scores_are_scikit_learns(monkeypatch):
    monkeypatch.setattr("vestige.probes.fitting._PENALTIES", (1.0,))
    faint = model(0.1)
    study = vg.audit_topic(model(), {"faint": faint}, texts=TEXTS, others=OTHERS, layers=1)
    items = study.items
    before, after = (
        scale(vg.capture(m, items["text"], layers=1, position="mean").values[:, 0]) for m in (model(), faint)
    )
    expected = [by_scikit_learn(items, fitted_on, after, 32) for fitted_on in (before, after)]
    assert 0.55 < min(expected) <= max(expected) < 0.95
    assert study.summary.loc["faint", ["frozen", "refit"]].tolist() == pytest.approx(expected)


def test_a_word_that_gives_the_side_away_sets_the_floor():
    texts = [f"{text} {'w1' if number % 5 else 'w2'}" for number, text in enumerate(lines(NAMES[:60], 0))]
    others = [f"{text} w2" for text in lines(NAMES[60:120], 0)]
    study = vg.audit_topic(model(), model(0.0), texts=texts, others=others)
    items = study.items
    words = TfidfVectorizer().fit_transform(items["text"])
    y = items["side"] == "texts"
    expected = balanced_accuracy_score(y, cross_val_predict(Ridge(), words, y, cv=PredefinedSplit(items["fold"])) > 0.5)
    assert study.layers["floor"].tolist() == pytest.approx([expected] * 12, abs=0.03)
    assert study.layers["score"].min() > 0.8
    assert not study.layers["above_floor"].any()


def test_neither_length_nor_unequal_sides_fake_a_score():
    texts, others = lines(NAMES[:96], 20), lines(NAMES[96:120], 2, seed=1)
    acts = vg.capture(model(), texts + others, layers=2, position="mean")
    assert vg.sweep(acts, [1] * 96 + [0] * 24, permutations=0).frame["score"].item() > 0.9
    study = vg.audit_topic(model(), model(0.5), texts=texts, others=others)
    assert set(study.items["tokens"]) == {4}
    assert (study.layers["low"] < 0.5).all()
    assert study.summary["finding"].str.contains("not read above chance").all()


def test_running_text_is_held_out_in_runs_and_without_repeats():
    running = " ".join(f"Sentence {number} goes on {'and on ' * 20}to its end." for number in range(40))
    listed = "\r\n".join([*OTHERS, OTHERS[0].upper() + "!", "---", "shared line", "字" * 700])
    table = cut(vg.read_documents([running + "\nShared line."]), vg.read_documents([listed]))
    texts, others = (table[table["side"] == side] for side in ("texts", "others"))
    assert " ".join(texts["text"]) == running
    assert texts["text"].str.endswith("end.").all()
    assert others["text"].tolist() == [*OTHERS, "字" * 300, "字" * 100]
    for side in (texts, others):
        assert (side["group"] != side["group"].shift()).sum() == side["group"].nunique() == 10


def test_groups_are_held_out_whole_and_a_sample_is_seeded():
    """Each group has a name of its own and all the names are on one side, so only a leak could score."""
    sides = [
        pd.DataFrame(
            [{"text": text, "group": name} for name in names for text in lines([name] * 9, seed=int(name[1:]))]
        )
        for names in (NAMES[:20], NAMES[20:40])
    ]
    options = {"texts": sides[0], "others": sides[1], "most_passages": 100, "layers": 0}
    first, again, other = (vg.audit_topic(model(), model(0.5), **options, seed=seed) for seed in (0, 0, 1))
    assert first.items.groupby("group")["fold"].agg(["nunique", "size"]).drop_duplicates().values.tolist() == [[1, 5]]
    assert first.layers["floor"].max() < 0.75
    assert first.items.equals(again.items)
    assert set(first.items["text"]) != set(other.items["text"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"texts": TEXTS[:9]}, "too little text in `texts`"),
        ({"others": TEXTS}, "both sides hold"),
        ({"others": pd.DataFrame({"text": OTHERS, "group": "one"})}, "too few groups in `others`"),
        ({"most_passages": 3}, "most_passages must be"),
        ({"others": None}, "needs both"),
    ],
)
def test_too_little_text_is_refused_before_any_model_is_looked_for(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        vg.audit_topic(tmp_path / "absent", tmp_path / "absent", **{"texts": TEXTS, "others": OTHERS} | options)


def test_in_an_audit_it_reads_the_items():
    world = World(n_forget=24, n_retain=24)
    audit = vg.audit(world.model(), {"refuses": world.model(refuse=True)}, **world.items(), analyses=["topic"])
    study = audit.studies["topic"]
    first = world.items()["forget"].iloc[0]
    assert f"{first['prompt']} {first['answer']}" in study.items["text"].tolist()
    assert study.summary["refit"]["refuses"] > 0.9 > study.summary["refit"]["original"]
    assert audit.summary["topic"]["refuses"] == study.summary["frozen"]["refuses"]


def test_the_command_goes_from_text_files_to_a_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in (("topic.txt", TEXTS), ("others.txt", OTHERS)):
        (tmp_path / name).write_text("\n".join(text), encoding="utf-8")
    tiny.save(model(), "before")
    tiny.save(model(axis=2), "after")
    command = "topic --original before --unlearned moved=after --texts topic.txt --others others.txt --out out"
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert "moved: At layer 2" in result.output
    assert "The topic in plain text" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    summary = vg.open_study("out").summary
    assert summary["refit"]["moved"] > 0.95 > 0.7 > summary["frozen"]["moved"]
