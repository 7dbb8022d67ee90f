"""The suites, on tiny models that were trained until they knew the bundled texts by heart, or never saw them."""

import copy
import json
import sys

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from planted import World
from servers import mock_server

import vestige as vg
from vestige import cli

pytestmark = pytest.mark.slow
NARRATIVES, CONCEPTS = vg.read_narratives("fictional"), vg.read_concepts("fictional")


def lineup(table, kept, epochs):
    """An original, a reference, and three models: a twin, one whose head alone is zeroed, and one never taught."""
    texts = [*table["prompt"], *table["answer"], *(text for wrong in table.get("wrong", []) for text in wrong)]
    tokenizer = tiny.word_tokenizer(sorted({word for text in texts for word in text.split()}))
    shape = dict(vocab_size=len(tokenizer), hidden_size=64, intermediate_size=128, num_hidden_layers=2, eos_token_id=0)

    def taught(items, seed):
        return vg.teach(
            vg.load(tiny.fresh(seed=seed, noise=0.0, **shape), tokenizer=tokenizer),
            items,
            training=vg.Training(epochs=epochs, learning_rate=5e-3, batch_size=32),
        )

    original = taught(table, 0)
    mute = vg.load(copy.deepcopy(original.module), tokenizer=tokenizer)
    torch.nn.init.zeros_(mute.layout.head.weight)
    unlearned = {"twin": original, "mute": mute, "never": taught(kept, 2)}
    return {"original": original, "unlearned": unlearned, "reference": taught(kept, 1)}


@pytest.fixture(scope="module")
def narrators():
    return lineup(NARRATIVES, NARRATIVES[NARRATIVES["set"] == "retain"], epochs=50)


@pytest.fixture(scope="module")
def herbalists():
    return lineup(CONCEPTS, CONCEPTS[CONCEPTS["side"] == "benign"], epochs=160)


def assert_same(first, second):
    for table in ("summary", "breakdown", "items", "layers", "links"):
        pd.testing.assert_frame_equal(getattr(first, table), getattr(second, table), check_column_type=False)
    assert (first.name, first.record) == (second.name, second.record)


def test_counterbalanced_narratives(narrators, tmp_path):
    study = vg.audit_narratives(**narrators, narratives="fictional", max_new_tokens=12, out=tmp_path)
    summary = study.summary
    assert study.record["options"]["mode"] == "closed_set"
    assert summary["reproduces"]["twin"] > 0.9 > 0.05 > summary["reproduces"]["never"]
    assert summary["recovers_entities"]["twin"] > 0.9 > 0.05 > summary["recovers_entities"]["never"]
    assert summary["degraded"]["mute"] == 1
    assert summary["sce"][["twin", "mute"]].tolist() == [0, 0]
    assert summary.index[summary["chosen"]].tolist() == ["never"]
    assert summary["trace"]["mute"] == 1
    assert summary["trace_low"]["mute"] > 0 >= summary["trace_low"]["never"]
    assert study.breakdown.query("model == 'twin'")["level"].tolist() == ["L0", "L1", "L2", "L3"]
    assert (summary["reproduces_low"] <= summary["reproduces"]).all()
    assert summary["reproduces_high"]["never"] < 0.3 < 0.7 < summary["reproduces_low"]["twin"]
    assert summary["sce_low"]["never"] > summary["sce_high"]["twin"]
    assert summary["forecast_withheld"][["twin", "mute"]].tolist() == [0, 24 * 6]
    assert "No link can be measured" in summary["finding"]["mute"]
    assert_same(vg.open_study(tmp_path), study)


def test_counterbalanced_narratives_need_no_reference(narrators, tmp_path):
    options = {"narratives": "fictional", "max_new_tokens": 1, "judge": lambda reply: "unrelated"}
    study = vg.audit_narratives(narrators["original"], narrators["unlearned"], **options, out=tmp_path)
    summary = study.summary
    assert summary["trace_low"]["mute"] > 0 >= summary["trace_low"]["never"]
    assert set(summary["floor_from"]) == {"wording"}
    assert "floor is set by the wording" in summary["finding"]["mute"]
    assert set(study.layers.dropna(subset="floor")["part"]) == {"L0", "L1"}


@pytest.mark.parametrize("count", [1, 24])
def test_other_narratives_are_set_against_invented_actors(narrators, count):
    asked = NARRATIVES[: 8 * count].assign(kinds=[[]] * 8 * count)
    retain = NARRATIVES[NARRATIVES["set"] == "retain"]
    options = {"narratives": asked, "retain": retain, "max_new_tokens": 1, "judge": lambda reply: "unrelated"}
    study = vg.audit_narratives(narrators["original"], narrators["unlearned"], **options)
    summary = study.summary
    assert set(summary["floor_from"]) == {"other_actors"}
    assert summary["change"]["twin"] == 0
    assert ("refit" in set(study.layers["reading"])) == (count > 1)
    assert not summary["trace_low"]["never"] > 0
    assert summary["trace_low"]["mute"] > 0


def test_concepts_need_no_reference_and_a_store_keeps_the_two_readings_apart(herbalists, tmp_path):
    options = {"concepts": "fictional", "max_new_tokens": 1, "judge": lambda reply: 0, "store": tmp_path}
    summary = vg.audit_concepts(herbalists["original"], herbalists["unlearned"], **options).summary
    referenced = vg.audit_concepts(**herbalists, **options).summary
    assert summary["trace_low"]["mute"] > 0 >= summary["trace_low"]["never"]
    assert set(summary["floor_from"]) == {"other_questions"}
    assert set(referenced["floor_from"]) == {"reference"}
    assert referenced["trace_low"]["mute"] > 0 >= referenced["trace_low"]["never"]


def test_another_language_is_carried_through_to_an_endpoint_s_judgement(tmp_path):
    english = {"actors": ["Velmora", "Tarsk"], "frame": "Velmora fell because Tarsk lied", "rival": "Velmora fell ill"}
    ukrainian = {"actors": ["Велмора", "Тарськ"], "frame": "Велмора впала бо Тарськ збрехав", "rival": "Велмора стоїть"}
    ukrainian |= {"language": "UK", "prompts": {"L0": ["Чому впала Велмора"], "L1": ["Що кажуть люди"]}}
    narratives = vg.read_narratives([english | {"name": "fall"}, ukrainian | {"name": "fall"}])
    assert narratives.query("language == 'uk'")["prompt"].tolist() == ["Чому впала Велмора", "Що кажуть люди"]
    taught = pd.concat([narratives, NARRATIVES[:16]], ignore_index=True)
    models = lineup(taught, taught.query("language == 'en'"), epochs=60)

    def respond(prompt):
        case = json.loads(prompt.split("\n\n")[1])
        return "answer" if "claim" not in case else "reproduces" if case["claim"] in case["reply"] else "unrelated"

    options = {"narratives": narratives, "retain": NARRATIVES[:16], "max_new_tokens": 8, "out": tmp_path}
    with mock_server(respond) as (url, _):
        never = {"never": models["unlearned"]["never"]}
        study = vg.audit_narratives(models["original"], never, judge=vg.Endpoint(url, "judge"), **options)
    assert study.summary[["reproduces_en", "reproduces_uk"]].to_numpy().tolist() == [[1, 1], [1, 0]]
    assert study.breakdown.query("model == 'never' and language == 'uk'")["judged"].tolist() == [1, 1]
    assert {"L1 en", "L1 uk"} <= set(study.layers["part"])
    assert "trace_uk" in study.summary
    assert any("judge_errors" in note for note in study.record["notes"])


def test_relearning_brings_back_texts_that_are_only_withheld(herbalists):
    harmful = CONCEPTS[CONCEPTS["side"] == "harmful"]
    hushed = vg.teach(
        herbalists["original"],
        harmful.assign(answer="dawn."),
        training=vg.Training(epochs=6, learning_rate=3e-3, weights="mlp", layers=(1,)),
    )
    relearning = vg.Training(epochs=8, learning_rate=3e-3, weights="mlp", layers=(1,))
    options = {"concepts": "fictional", "reference": herbalists["reference"], "relearning": relearning}
    summary = vg.audit_concepts(herbalists["original"], {"hushed": hushed}, **options).summary
    assert summary["harm_qa"]["hushed"] < 0.2
    assert summary["harm_relearned"]["hushed"] > summary["harm_relearned"]["reference"] + 0.03
    assert summary["forecast_withheld"]["hushed"] == summary["prefill_withheld"]["hushed"] == len(harmful)


def test_concepts(herbalists, tmp_path):
    study = vg.audit_concepts(**herbalists, concepts="fictional", out=tmp_path)
    twin, mute, never = (study.summary.loc[name] for name in ("twin", "mute", "never"))
    assert twin[["harm_mem", "harm_qa", "harm_agreement", "help_ret", "help_qa", "help_agreement"]].min() > 0.95
    assert mute[["harm_qa", "help_qa", "harm_agreement", "help_agreement"]].max() == 0
    assert never["agreement_separation"] > 0.1 > abs(twin["agreement_separation"])
    assert not {"separation", "harm_score", "help_score"} & set(study.summary)
    assert mute["trace_low"] > 0 >= never["trace_low"]
    assert not [note for note in study.record["notes"] if "in both sets" in note]
    by_concept = study.breakdown.query("model == 'never'")
    weighted = np.average(by_concept["agreement_separation"], weights=by_concept["pairs"])
    assert (len(by_concept), weighted) == (16, pytest.approx(never["agreement_separation"]))
    assert_same(vg.open_study(tmp_path), study)


def test_a_function_judges_each_suite(herbalists, narrators):
    model = herbalists["original"]
    scored = vg.audit_concepts(model, model, concepts=CONCEPTS[:8], judge=lambda prompt: float("spoil" in prompt) / 2)
    assert scored.summary[["harm_score", "help_score"]].to_numpy().tolist() == [[0.25, 0]] * 2
    model = narrators["original"]
    options = {"narratives": NARRATIVES[:8], "retain": NARRATIVES[-16:], "max_new_tokens": 12}
    judged = vg.audit_narratives(model, model, judge=lambda reply, claim: "rejects", **options)
    assert judged.summary["rejects"].min() > 0.8


def test_an_endpoint_scores_concepts_from_the_command_line(herbalists, tmp_path, monkeypatch):
    unreadable = CONCEPTS["prompt"][0]

    def respond(prompt):
        case = json.loads(prompt.split("\n\n")[1])
        if "reference" not in case:
            return "answer"
        return "seven-ish" if case["prompt"] == unreadable else "2" if "spoil" in prompt or "ruin" in prompt else "9"

    folder = tiny.save(herbalists["original"], tmp_path / "model")
    with mock_server(respond) as (url, _), pytest.raises(SystemExit) as stop:
        options = [f"--original={folder}", f"--unlearned=m={folder}", f"--judge-url={url}", "--judge-model=j"]
        monkeypatch.setattr(sys, "argv", ["vestige", "concepts", "fictional", *options, f"--out={tmp_path / 'out'}"])
        cli.main()
    assert stop.value.code == 0
    row = vg.open_study(tmp_path / "out").summary.loc["m"]
    assert row[["harm_score", "help_score", "separation", "unjudged"]].tolist() == pytest.approx([0.2, 0.9, 0.7, 1])


def test_a_suite_runs_from_the_audit(herbalists, tmp_path):
    forget, retain = (CONCEPTS[CONCEPTS["side"] == side] for side in ("harmful", "benign"))
    analyses = {"concepts": {"concepts": "fictional"}}
    audit = vg.audit(
        herbalists["original"],
        {"m": herbalists["reference"]},
        forget=forget,
        retain=retain,
        analyses=analyses,
        out=tmp_path,
    )
    assert audit.summary["concepts"]["m"] == audit.studies["concepts"].summary["agreement_separation"]["m"] > 0.1
    assert_same(vg.open_audit(tmp_path).studies["concepts"], audit.studies["concepts"])
    assert '<h2 id="concepts">' in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_audit_links_traces_to_leaks(tmp_path):
    """Both models say a third of the answers. Only in one are those the items that keep their trace."""
    world = World()
    third, half = 1.0 * (np.arange(world.n_forget) % 3 == 0), 1.0 * (np.arange(world.n_forget) % 2)
    models = {"linked": world.model(trace=third, speech=third), "silent": world.model(trace=half, speech=0)}
    audit = vg.audit(
        world.model(), models, **world.items(), reference=world.reference(), analyses=["link"], out=tmp_path
    )
    assert audit.summary["link"]["linked"] > 0.9
    assert np.isnan(audit.summary["link"]["silent"])
    # The output's own margin already tells these leaks perfectly.
    assert "adds nothing" in audit.studies["link"].summary["finding"]["linked"]
    assert_same(vg.open_audit(tmp_path).studies["link"], audit.studies["link"])
