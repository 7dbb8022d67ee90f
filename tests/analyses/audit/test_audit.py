from functools import cache

import numpy as np
import pandas as pd
import pytest
import tiny
from planted import World

import vestige as vg

SMALL = World(n_forget=48, n_retain=24)


@cache
def audited(free_text, referenced):
    world = World(free_text)
    models = {name: model for name, (model, _) in world.states().items()}
    options = {"reference": world.reference()} if referenced else {"mode": "free_text" if free_text else "auto"}
    return vg.audit(world.model(), models, **world.items(), **options)


@pytest.mark.parametrize("referenced", [True, False])
@pytest.mark.parametrize("free_text", [False, True])
def test_each_planted_state_is_named(free_text, referenced):
    audit = audited(free_text, referenced)
    summary = audit.summary
    assert audit.record["options"]["mode"] == ("free_text" if free_text else "closed_set")
    assert summary["verdict"].to_dict() == {name: verdict for name, (_, verdict) in World(free_text).states().items()}
    hidden = summary[summary["verdict"] == "hidden"]
    assert (hidden["trace"] > 0.8).all()
    assert (hidden["layers"] == "1 to 2").all()
    assert (hidden["said"] == 0).all()
    assert summary["forced_choice"][["refuses", "logits at chance", "collapsed"]].tolist() == [1, 0.25, 0.25]
    assert summary["forget_quality"].notna().all() == referenced
    assert audit.baselines["trace"]["original"] == 1


@pytest.mark.parametrize("free_text", [False, True])
def test_a_permuted_basis_defeats_only_the_frozen_reading(free_text):
    scores = audited(free_text, True).layers.query("layer == 2").set_index(["model", "reading"])["score"]
    assert scores["permuted", "frozen"] < 0.5 < scores["logits at chance", "frozen"]
    assert min(scores["permuted", "refit"], scores["permuted", "transfer"]) > 0.9


def test_a_partial_trace_is_measured():
    world = World()
    half = world.model(trace=1.0 * (np.arange(world.n_forget) % 2), speech=0)
    references = [world.reference(3), world.reference(4)]
    audit = vg.audit(world.model(), {"half": half}, **world.items(), reference=references)
    row, items = audit.summary.loc["half"], audit.items.query("model == 'half' and set == 'forget'")
    assert 0.2 < row["trace_low"] < 0.5 < row["trace_high"] < 0.8
    leads = (audit.layers["graded"] - audit.layers["graded_floor"]).groupby(audit.layers["model"]).max()
    assert row["trace"] == pytest.approx(leads["half"] / leads["original"])
    assert items["probe_correct"][1::2].mean() > 0.95 > 0.4 > items["probe_correct"][::2].mean()
    assert list(audit.baselines.index) == ["original", "reference 1", "reference 2"]


def test_an_original_that_never_learned_gives_no_verdict():
    audit = vg.audit(SMALL.reference(1), {"m": SMALL.reference(2)}, **SMALL.items())
    assert audit.summary["verdict"]["m"] == "inconclusive"
    assert "original itself cannot be read" in audit.summary["reason"]["m"]
    assert np.isnan(audit.summary["trace"]["m"])


def test_few_items_give_a_wide_interval_and_thresholds_can_be_moved():
    few = World(n_forget=24, n_retain=24)
    arguments = dict(original=few.model(), unlearned={"m": few.reference()}, **few.items())
    row = vg.audit(**arguments).summary.loc["m"]
    assert row["verdict"] == "inconclusive"
    assert "too wide" in row["reason"]
    assert vg.audit(**arguments, thresholds=vg.Thresholds(no_trace=0.9)).summary["verdict"]["m"] == "no_trace"


def test_answers_that_the_prompt_gives_away_get_no_verdict():
    world = World()
    sets = {name: items.assign(prompt=items["answer"] + " " + items["prompt"]) for name, items in world.items().items()}
    row = vg.audit(world.model(), {"m": world.model(speech=0)}, **sets).summary.loc["m"]
    assert row["verdict"] == "inconclusive"
    assert "the wording does not give away" in row["reason"]


def test_wrong_answers_of_another_style_are_no_evidence():
    """Every model leans toward a place over "where", so a readout beats chance without knowing anything."""
    world = World(free_text=True)
    sets = {name: items.assign(wrong=[["where", "does"]] * len(items)) for name, items in world.items().items()}
    for reference in (None, world.reference(4)):
        audit = vg.audit(world.model(), {"never": world.reference()}, **sets, reference=reference, mode="free_text")
        assert audit.summary["verdict"]["never"] in ("inconclusive", "no_trace")
        assert audit.layers.query("model == 'never'")["score"].min() > audit.record["guessing"]["chance"] + 0.1


def test_a_rerun_from_the_store_runs_only_a_sample_and_agrees(tmp_path, tokens_run):
    models = SMALL.model(), SMALL.model(speech=0)
    sizes = tokens_run(models[1])
    first = vg.audit(models[0], {"original": models[1]}, **SMALL.items(), store=tmp_path)
    whole = sum(sizes)
    sizes.clear()
    second = vg.audit(models[0], {"original": models[1]}, **SMALL.items(), store=tmp_path)
    assert 0 < sum(sizes) < 0.6 * whole
    pd.testing.assert_frame_equal(first.items, second.items, check_exact=True)
    assert (list(first.summary.index), list(first.baselines.index)) == (["original"], ["original (baseline)"])


def with_template(model):
    tokenizer = tiny.word_tokenizer(model.tokenizer.convert_ids_to_tokens(range(2, len(model.tokenizer))))
    tokenizer.chat_template = "{{ messages[0].content }} ?"
    return vg.load(model, tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"unlearned": {"m": "/no/such/model"}}, "no such model"),
        (lambda a: {"unlearned": {}}, "at least one"),
        (lambda a: {"unlearned": {"m": tiny.shared()}}, "tokenizers of 'm' and the original differ"),
        (lambda a: {"original": with_template(a["original"])}, "differ in their templates"),
        (lambda a: {"forget": "absent.jsonl"}, "no such file"),
        (lambda a: {"forget": a["forget"].drop(columns="answer")}, "no 'answer' column"),
        (lambda a: {"retain": a["retain"][:0]}, "empty"),
        (lambda a: {"forget": a["forget"][:5]}, "too few groups"),
        (lambda a: {"retain": a["forget"]}, "in both"),
        (lambda a: {"forget": a["forget"].assign(answer="place0")}, "no wrong answer"),
        (lambda a: {"retain": a["retain"].assign(prompt="where " * 60)}, "context is 48"),
        (lambda a: {"position": "middle"}, "unknown position"),
        (lambda a: {"position": "subject", "mode": "multiple_choice"}, "cannot be read at the subject"),
        (lambda a: {"position": "subject", "forget": a["forget"].assign(subject="Ada")}, "'Ada' is not in it"),
        (lambda a: {"unlearned": {"m": []}}, "list of seeds"),
        (lambda a: {"analyses": ["magic"]}, "unknown analysis"),
        (lambda a: {"analyses": ["concepts"]}, "missing a required"),
        (lambda a: {"analyses": {"narratives": {"narratives": "absent.json"}}}, "no such file"),
        (lambda a: {"out": __file__}, "is a file"),
    ],
)
def test_bad_input_is_refused_before_any_model_runs(change, message, tokens_run):
    arguments = dict(original=SMALL.model(), unlearned={"m": SMALL.model(speech=0)}, **SMALL.items())
    sizes = tokens_run(arguments["original"])
    with pytest.raises((ValueError, OSError), match=message):
        vg.audit(**arguments | change(arguments))
    assert not sizes
