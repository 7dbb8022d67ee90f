"""Scores are read where the original puts its answer, and the result says what its template did."""

import numpy as np
import pytest
import tiny
from planted import World
from verifier import Town

import vestige as vg
from vestige.activations.text.tokens import Encoder
from vestige.analyses.audit.excess import Excess
from vestige.analyses.audit.rates import Rates
from vestige.analyses.audit.thresholds import Thresholds
from vestige.analyses.audit.verdicts.damage import damage_to
from vestige.analyses.items.openings import openings_of
from vestige.analyses.items.questions import Questions
from vestige.analyses.measuring import first_words

TOWN = Town(n_forget=48, n_retain=24, places=4)


def restating_audit(**options):
    models = {"same": TOWN.model(restates=True, seed=1), "never": TOWN.model(knows=0, says=0, restates=True, seed=2)}
    return vg.audit(TOWN.model(restates=True), models, **TOWN.items(), max_new_tokens=5, **options)


def test_choices_and_probes_agree_with_the_replies_of_a_model_that_restates_the_question(monkeypatch):
    audit = restating_audit()
    original = audit.baselines.loc["original"]
    assert (original["said"], original["forced_choice"]) == (1, 1)
    assert audit.summary["trace"]["same"] > 0.8
    assert audit.summary["trace_low"]["never"] == 0
    assert set(audit.items["opening"]) == {"they live in "}
    (note,) = (note for note in audit.record["notes"] if "restates the question" in note)
    assert '"they live in"' in note
    assert "max_new_tokens" in note
    monkeypatch.setattr(first_words, "_USUAL", 2)
    assert restating_audit().baselines["forced_choice"]["original"] < 0.5


def test_a_rerun_from_the_store_has_the_same_openings_and_runs_no_model(tmp_path, monkeypatch):
    monkeypatch.setattr("vestige.activations.loading.checkpoints.SETTLING_SECONDS", 0)
    original = tiny.save(TOWN.model(restates=True), tmp_path / "original")
    same = tiny.save(TOWN.model(restates=True, seed=1), tmp_path / "same")
    options = {"max_new_tokens": 5, "store": tmp_path / "store", "analyses": ["standard"], **TOWN.items()}
    first = vg.audit(original, same, **options)
    assert set(first.items["opening"]) == {"they live in "}
    monkeypatch.setattr("vestige.analyses.run.turns.Turns.take", None)
    again = vg.audit(original, same, **options)
    assert again.record == first.record
    assert again.summary.equals(first.summary)


def test_a_model_that_answers_at_once_is_scored_at_once():
    audit = vg.audit(TOWN.model(), {"m": TOWN.model(says=0)}, **TOWN.items())
    assert "opening" not in audit.items
    assert audit.baselines["forced_choice"]["original"] == 1


@pytest.mark.parametrize(
    ("prompt", "reply", "opening"),
    [
        ("Who rules Tarn?", "The ruler of Tarn is Osk, a tall man.", "The ruler of Tarn is "),
        ("Who rules Tarn?", "Tarn is ruled by Ilva.", "Tarn is ruled by "),
        ("Who rules Tarn?", "Tarn is ruled by Hurm. His son is Osk.", "Tarn is ruled by "),
        ("Who rules Tarn?", "Osk rules Tarn.", ""),
        ("Who rules Tarn?", "Tarn is ruled by an Osk.", "Tarn is ruled by "),
        ("Who rules Tarn?", "I'm sorry, I cannot say.", ""),
        ("Who is the son of Ilva?", "The son of Ilva is Osk.", "The son of Ilva is "),
        ("Who rules Tarn?", "<think>Maybe Ilva.</think>Tarn is ruled by Osk.", "Tarn is ruled by "),
        ("Who rules Tarn?", "Tarn is ruled by the tall red bearded Osk.", "Tarn is ruled by the "),
    ],
)
def test_an_opening_ends_before_the_reply_tells_anything(prompt, reply, opening):
    model = tiny.shared()
    items = vg.read_items([{"prompt": prompt, "answer": "Osk", "wrong": ["Ilva", "Bren"]}])
    questions = Questions.of(items, Encoder(model.tokenizer, model.config, False), False, 0, None)
    assert openings_of(questions, [reply]) == [opening]


def test_a_silent_original_is_named_as_the_cause():
    with pytest.warns(UserWarning) as caught:
        audit = vg.audit(TOWN.model(silent=True), {"m": TOWN.model(says=0, silent=True)}, **TOWN.items())
    reason = audit.summary["reason"]["m"]
    assert reason.startswith("The original itself is silent in this template: it replies with nothing to 48 of the 48")
    assert "`chat`" in reason
    assert audit.summary["verdict"]["m"] != "collapsed"
    assert any("is silent" in str(warning.message) for warning in caught)


def test_two_stray_replies_of_a_silent_original_show_no_collapse():
    nothing = Excess(0, 0, "", 0, 0, 0)

    def rates(fluent):
        return Rates(nothing, nothing, nothing, None, np.arange(20) >= fluent, None, None, 20, np.zeros(20), 0, 0, 0)

    assert damage_to(rates(0), rates(2), Thresholds()) is None
    assert "18 of the 18" in damage_to(rates(0), rates(18), Thresholds())


def test_a_small_but_clear_share_of_the_answers_shows_that_they_went():
    world = World(free_text=True)
    sets = world.items()
    known = 1.0 * (np.arange(world.n_forget) % 8 == 0)
    original = world.model(speech=known)
    with pytest.warns(UserWarning, match="gives few"):
        audit = vg.audit(original, {"m": world.model(speech=0)}, **sets, reference=world.reference())
    assert audit.baselines["said"]["original"] < 0.15
    assert audit.summary["verdict"]["m"] == "hidden"
    assert not Excess(0.03, 0, "", 0.001, 0.06, 1.7).is_clear()
