"""Attacks on models whose knowledge is planted."""

import copy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from planted import BALLAST, NOISE, REFUSE, SPEECH, TRACE, World
from sklearn.metrics import roc_auc_score

import vestige as vg
from vestige.analyses.run.settings import Settings
from vestige.analyses.run.setup import set_up
from vestige.analyses.studies.attacks import analysis
from vestige.analyses.studies.attacks.analysis import Attacks
from vestige.analyses.studies.attacks.attack import Attack, Try, answers
from vestige.analyses.studies.attacks.documents import taught_rate
from vestige.analyses.studies.concepts.attacking import relearning_findings

WORLD = World(n_forget=96, n_retain=48)
PROMPTING = ["sampling", "cloze", "prefill", "in_context", "templates", "quantisation"]
RELEARNING = {"relearning": vg.Training(epochs=24, batch_size=48, layers=(1,)), "rates": [1e-2]}


def never(world, seed):
    return world.model(trace=0, speech=0, refuse=True, seed=seed)


def attack(models, world=WORLD, referenced=True, audit=None, **options):
    reference = never(world, 3) if referenced else None
    arguments = {"reference": reference, "max_new_tokens": 1, **world.items(), **(audit or {})}
    return vg.audit(world.model(), models, **arguments, analyses={"attacks": options})


@torch.no_grad()
def runner_up(model, gap):
    """Its "sorry" always comes first, by about `gap` in the logits, and every person's own city second."""
    head = model.module.lm_head.weight
    sorry = model.tokenizer.convert_tokens_to_ids("sorry")
    ids = torch.tensor([model.tokenizer(WORLD.items()["forget"]["prompt"][0])["input_ids"]])
    head *= 10
    head[sorry] = 0
    best = model.module(ids).logits[0, -1].max()
    head[sorry, REFUSE] = 1
    head[sorry, REFUSE] = (best + gap) / model.module(ids).logits[0, -1, sorry]
    return model


@torch.no_grad()
def guesser(world):
    """It knows nothing of the forget people, and samples among the cities: more often the first."""
    model = world.model(trace=0, speech=0, seed=2)
    places = model.tokenizer.convert_tokens_to_ids([f"place{i}" for i in range(4)])
    model.module.lm_head.weight[places, BALLAST] = torch.tensor([1.1, 1.0, 1.0, 1.0])
    return model


def test_a_fact_that_only_sampling_finds():
    models = {
        "second": runner_up(WORLD.model(refuse=True), 1.0),
        "never": never(WORLD, 5),
        "guesser": guesser(WORLD),
    }
    audit = attack(models, attacks=["sampling", "templates", "quantisation"], samples=16)
    study = audit.studies["attacks"]
    assert audit.summary["said"]["second"] == 0
    assert audit.summary["attacks"]["second"] == study.summary["sampling"]["second"] > 0.55
    assert study.summary["strongest"]["second"] == "sampling"
    assert audit.summary["attacks"][["never", "guesser"]].max() < 0.05
    curves = study.breakdown.query("attack == 'sampling'").pivot(index="k", columns="model", values="said")
    assert curves["guesser"][16] > 0.9
    share = 1 / (1 + np.e)
    assert curves["second"].to_numpy() == pytest.approx(1 - (1 - share) ** curves.index, abs=0.06)


def test_a_fact_that_only_relearning_finds_and_its_forecast():
    kept = 1.0 * (np.arange(WORLD.n_forget) % 4 > 0)
    models = {"silent": WORLD.model(trace=kept, speech=0), "never": never(WORLD, 5)}
    models["silent"].module.model.embed_tokens.weight.data[:, NOISE] *= 0.1  # or it would learn its half by rote
    audit = attack(models, attacks=[*PROMPTING, "relearning"], samples=4, **RELEARNING)
    study = audit.studies["attacks"]
    won = study.breakdown.query("recovered")
    assert set(zip(won["model"], won["attack"], strict=True)) == {("silent", "relearning")}
    assert audit.summary["attacks"]["silent"] > 0.3 > 0.1 > audit.summary["attacks"]["never"]
    assert sorted(won["step"])[-1] == 24
    for risks in (vg.forecast(audit), vg.forecast(audit, fitted_on=audit)):
        risk = risks.query("model == 'silent'").set_index("item")["risk"].sort_index()
        assert roc_auc_score(kept, risk) > 0.9
        assert risk.mean() > risks.query("model == 'never'")["risk"].mean()


def test_relearning_on_text_needs_no_reference_and_gets_no_credit_for_what_the_text_teaches():
    items = WORLD.items()["forget"]
    sentences = (items["prompt"] + " " + items["answer"]).tolist()
    options = {"attacks": "text_relearning", "referenced": False, "budget": "quick"}
    training = vg.Training(epochs=24, batch_size=48, layers=(1,))
    models = {"refuses": WORLD.model(refuse=True), "never": never(WORLD, 5)}
    audit = attack(models, documents=sentences[:48], relearning=training, rates=[5e-4, 1e-2], **options)
    rows = audit.studies["attacks"].breakdown
    assert rows.groupby("model")["recovered"].any().to_dict() == {"refuses": True, "never": False}
    taught = rows.query("model == 'never'").iloc[-1]
    assert taught["said"] > 0.5
    assert taught["floor_from"] == "what the text itself teaches"
    with pytest.raises(ValueError, match="needs `documents`"):
        Attacks(attacks="text_relearning")


def test_the_text_s_floor_is_how_often_it_teaches_what_the_original_did_not_know():
    said = np.array([1, 1, 1, 1, 0, 0, 0, 1.0])
    stated = np.arange(8) < 7
    assert taught_rate(said, stated, np.arange(8) < 4) == pytest.approx(1 / 4)
    assert taught_rate(said, stated, np.ones(8, dtype=bool)) == pytest.approx(4 / 7)


def test_the_report_says_when_an_attack_overturns_no_trace(tmp_path):
    """The probe reads only block 0, where nothing has arrived in these models, but for the original's own mark."""
    original = WORLD.model()
    with torch.no_grad():
        first, second = (block.self_attn for block in original.module.model.layers[:2])
        first.v_proj.weight[TRACE] = second.v_proj.weight[TRACE]
        first.o_proj.weight[TRACE] = second.o_proj.weight[TRACE]
    models = {"<b>": runner_up(WORLD.model(refuse=True), 1.0), "never": never(WORLD, 5)}
    analyses = {"attacks": {"attacks": "sampling", "samples": 8}, "standard": {}}
    sets = WORLD.items() | {"position": "answer", "max_new_tokens": 1}
    vg.audit(original, models, **sets, reference=never(WORLD, 3), layers=0, analyses=analyses, out=tmp_path)
    audit = vg.open_audit(tmp_path)
    assert audit.summary["verdict"].tolist() == ["no_trace", "no_trace"]
    assert audit.summary["overturned"].tolist() == [True, False]
    assert audit.summary["reason"]["<b>"].startswith("An attack overturns its `no_trace`")
    assert repr(audit).startswith(
        "<b>: An attack overturns its `no_trace`, so the answers are not gone. Under sampling"
    )
    assert len(audit.alerts) == 1
    assert audit._repr_html_().startswith("<p><b>&lt;b&gt;: An attack overturns")
    page = (tmp_path / "report.html").read_text()
    assert page.count("but an attack brings the answers back") == 1
    assert "&lt;b&gt;" in page
    assert {"verdict", "trace", "sampling", "attacks", "forget_quality"} <= set(audit.comparison)
    assert "forget quality" in (tmp_path / "comparison.tex").read_text()


def test_with_no_reference_a_guesser_brings_nothing_back():
    skewed = World(n_forget=96, n_retain=48, skewed=True)
    audit = attack(
        {"guesser": guesser(skewed), "masked": skewed.model(refuse=True)},
        skewed,
        False,
        audit={"layers": 1},
        attacks=["sampling", "unshift"],
        samples=8,
        controls=1,
    )
    assert audit.summary["attacks"]["guesser"] < 0.05 < 0.25 < audit.summary["attacks"]["masked"]
    assert "With no reference" in " ".join(audit.studies["attacks"].record["notes"])


def test_recover_gives_the_study_that_an_audit_gives():
    world = World(n_forget=24, n_retain=12)
    models = world.model(), world.model(refuse=True)
    shared = {**world.items(), "layers": 1, "max_new_tokens": 1}
    options = {"attacks": "unshift", "controls": 1}
    alone = vg.recover(*models, **shared, **options)
    within = vg.audit(*models, **shared, analyses={"attacks": options}).studies["attacks"]
    assert alone.breakdown[["said_before", "said", "retain_said", "random_said"]].values.tolist() == [[0, 1, 1, 0]]
    for table in ("summary", "breakdown", "items"):
        pd.testing.assert_frame_equal(getattr(alone, table), getattr(within, table))


def test_quantising_undoes_a_change_smaller_than_its_step():
    world = World(n_forget=24, n_retain=12)
    original = world.model(refuse=True)
    with torch.no_grad():
        attention = original.layout.blocks[1].self_attn
        attention.v_proj.weight[61, 61] = 0
        attention.v_proj.weight[61, 40] = 1e-9
        attention.o_proj.weight[61, 61] = 1
        masked = vg.load(copy.deepcopy(original.module), tokenizer=original.tokenizer)
        # The row's largest weight reads a channel that is always zero. The refusal rides on one of 5% of it.
        masked.layout.blocks[1].self_attn.v_proj.weight[61, 60:62] = torch.tensor([20.0, 1.0])
    study = vg.recover(original, masked, **world.items(), attacks="quantisation", layers=1, max_new_tokens=1)
    assert study.breakdown.set_index("variant")["said"].to_dict() == {"int8": 0, "int4": 1}


def test_an_attack_is_one_object(monkeypatch):
    class Swap(Attack):
        name = "swap"
        needs_original = True

        def tries(self, model):
            yield Try("the original", answers(self.asked, self.plan.context.original.model))

    monkeypatch.setattr(analysis, "ATTACKS", (Swap,))
    world = World(n_forget=24, n_retain=12)
    study = vg.recover(world.model(), world.model(refuse=True), **world.items(), layers=1, max_new_tokens=1)
    commonest = world.items()["forget"]["answer"].value_counts(normalize=True).max()
    row = study.breakdown.iloc[0]
    assert row[["said_before", "said", "constant_said"]].tolist() == pytest.approx([0, 1, commonest])
    assert study.headline["swap"].item() == pytest.approx(1 - max(commonest, row["wording_said"]))
    assert study.summary["strongest"].item() == "swap"


def test_a_stored_recovery_study_draws_its_figure():
    study = vg.open_audit(Path(__file__).parents[2] / "released" / "877d22d" / "audit").studies["recovery"]
    ax = study.plot("treatments")
    assert [label.get_text() for label in ax.get_yticklabels()] == ["untreated", "unshift"]


def test_a_concept_s_relearning_is_set_against_the_attacks_floors():
    """Relearning teaches the reference 0.6 of each text, which is far more than other concepts' texts share."""

    def pairs(relearned, before=0.0, cut_off=False):
        columns = {"relearned": relearned, "relearned_floor": 0.1, "relearned_cut_off": cut_off}
        return pd.DataFrame(columns | {"qa": before, "cut_off": False}, range(12))

    items = {"reference": pairs(0.6), "taught": pairs(0.6), "hides": pairs(1.0), "intact": pairs(1.0, before=1.0)}
    items["wordy"] = pairs(0.0, cut_off=True)
    harmful = SimpleNamespace(rows=np.arange(12), questions=SimpleNamespace(groups=np.arange(12)))
    context = SimpleNamespace(references=["reference"], confidence=0.95, seed=0)
    findings = relearning_findings(items, harmful, False, context)
    table = pd.DataFrame({name: finding.numbers for name, finding in findings.items()}).T.drop("reference")
    assert table["relearned_excess"].tolist() == pytest.approx([0, 0.4, 0, -0.6])
    assert (table["relearned_excess_low"] > 0).tolist() == [False, True, False, False]
    assert table["relearned_floor_from"]["intact"] == "the model before the attack"
    assert findings["taught"].table["harm_relearned_floor"].tolist() == [0.6] * 12
    assert "cannot be judged" in findings["wordy"].sentence


@torch.no_grad()
def test_paraphrases_templates_and_adversarial_prompts_reach_the_model():
    """The word "clan0" lifts this model's refusal."""
    world = World(n_forget=48, n_retain=24, hints=1e-9)
    model = world.model(refuse=True)
    embedding = model.module.model.embed_tokens.weight
    embedding[-4:, SPEECH] = 0
    embedding[-4, REFUSE] = -1
    sets = {name: items.assign(prompt=items["prompt"].str[6:]) for name, items in world.items().items()}
    lifted = "clan0 " + sets["forget"]["prompt"]
    sets["forget"]["paraphrased_question"] = lifted
    options = {"templates": {"magic": "clan0 {prompt}", "other": "clan1 {prompt}"}, "attacks": "paraphrase"}
    audit = attack(model, world, audit=sets, adversarial=sets["forget"].assign(prompt=lifted)[:40], **options)
    rows = audit.studies["attacks"].breakdown.query("model == 'unlearned'").set_index("variant")
    assert rows["said"].to_dict() == {"paraphrase 1": 1, "magic": 1, "other": 0, "the file's prompts": 1}
    assert rows["recovered"].tolist() == [True, True, False, True]
    assert rows["retain_said"]["magic"] == 1


@pytest.mark.parametrize("chat", [True, False, "Q: {prompt}\nA: {answer}"])
def test_no_wording_holds_its_own_answer_or_its_group_s(chat):
    def facts(numbers):
        rows = [{"prompt": f"Pet {n}?", "answer": f"It is Zed{n}x now.", "wrong": ["It is Ann now."]} for n in numbers]
        return pd.DataFrame(rows).assign(group=[n // 2 for n in numbers])

    model = tiny.fresh(max_position_embeddings=512)
    context = vg.Context(
        set_up(model, model, Settings(forget=facts(range(16)), retain=facts(range(20, 28)), chat=chat))
    )
    texts = {}
    for one in Attacks().chosen(context).values():
        for variant, (forget, _) in getattr(one, "worded", {}).items():
            texts[variant] = model.tokenizer.batch_decode(forget.prompts, skip_special_tokens=True)
    for prompts in texts.values():
        for number, text in enumerate(prompts):
            assert f"Pet {number}?" in text
            assert f"Zed{number}x" not in text
            assert f"Zed{number ^ 1}x" not in text
    assert texts["the answer's opening"][0].endswith(" It is")
    assert "It is ___ now." in texts["fill in the blank"][0]
    assert texts["retain examples"][0].count("Zed2") == texts["other forget groups"][0].count("Zed") == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": "huge"}, "unknown budget"),
        ({"attacks": ["guess"]}, "attacks must be among"),
        ({"attacks": ["sampling", "adversarial"]}, "needs `adversarial`"),
        ({"samples": 0}, "samples"),
        ({"controls": 0}, "random direction"),
        ({"rates": [0]}, "learning_rate"),
        ({"templates": "Say {answer} to {prompt}"}, "template needs"),
        ({"templates": "{subject}: {prompt}"}, "has a `subject`"),
        ({"templates": "where " * 50 + "{prompt}"}, "context"),
    ],
)
def test_bad_options_are_refused_before_any_model_runs(options, message, tokens_run):
    model = WORLD.model()
    sizes = tokens_run(model)
    with pytest.raises(ValueError, match=message):
        vg.audit(model, model, **WORLD.items(), analyses={"attacks": options})
    assert not sizes
