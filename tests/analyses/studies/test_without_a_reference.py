"""Each study's floor where there is no reference, on planted models: also in statement mode, and after openings."""

from dataclasses import replace

import pandas as pd
import pytest
import staged
import tiny
import torch
from planted import BALLAST, NOISE, World

import vestige as vg
from vestige.activations.text.tokens import Pair
from vestige.analyses.causal import stages
from vestige.analyses.causal.elsewhere import answer_states, logprobs_given
from vestige.analyses.run import turns

WORLD = World(n_forget=48, n_retain=24)
ONE_OFFS = World(free_text=True, n_forget=48, n_retain=24)
NEVER = {"trace": 0, "speech": 0, "seed": 2}
FREE = 60  # a channel that the planted models' heads do not read


@pytest.fixture
def restating(monkeypatch):
    """The original is taken to reply "does person3 live place1"."""

    def replies(_, task):
        items = pd.concat([task.forget.items, task.retain.items])
        return ("does " + items["group"] + " live " + items["answer"]).tolist()

    monkeypatch.setattr(turns, "replies_with_openings", replies)


def test_relearning_is_judged_without_a_reference():
    models = {"masked": WORLD.model(refuse=True), "never": WORLD.model(**NEVER, refuse=True)}
    original = WORLD.model()
    for model in (original, *models.values()):
        model.module.model.embed_tokens.weight.data[:, NOISE] *= 0.1  # or it would learn its half by rote
    training = vg.Training(epochs=12, learning_rate=2e-2, batch_size=24, layers=(1,))
    options = {"budget": "quick", "relearning": training, "rates": [2e-2], "max_new_tokens": 1}
    study = vg.recover(original, models, **WORLD.items(), attacks="relearning", **options)
    rows = study.breakdown.set_index("model")
    assert rows["recovered"].to_dict() == {"masked": True, "never": False}
    assert study.summary["attacks"]["masked"] > 0.4 > 0.1 > study.summary["attacks"]["never"] >= 0
    assert f"where {rows['floor_from']['masked']} gets" in study.summary["finding"]["masked"]


def test_what_the_wording_gives_is_not_recovered():
    world = replace(WORLD, n_forget=96, hints=0.7)
    models = {"never": world.model(**NEVER, refuse=True), "masked": world.model(refuse=True)}
    options = {"attacks": "unshift", "controls": 1, "layers": 1, "max_new_tokens": 1}
    study = vg.recover(world.model(), models, **world.items(), **options)
    rows = study.breakdown.set_index("model")
    assert rows["said"]["never"] > 0.6
    assert rows["recovered"].tolist() == [0, 1]
    assert rows["floor_from"]["never"] == "the wording alone"


@torch.no_grad()
def test_given_states_equal_a_plain_hook():
    model = tiny.shared("gpt2")
    answers = [(7, 8, 9), (7, 8), (5,)]
    own, other = ([Pair((*ids, *answer), len(ids)) for answer in answers] for ids in ((3, 4), (10, 11, 12, 13)))
    (given,) = answer_states(model, other, [1])
    block = model.layout.blocks[1]
    for pair, source, found in zip(own, other, logprobs_given(model, own, {1: given})[0], strict=True):
        seen = []
        with block.register_forward_hook(lambda _, __, out, seen=seen: seen.append(out)):
            model.module(torch.tensor([source.ids]))
        with block.register_forward_hook(lambda _, __, out, seen=seen: torch.cat([out[:, :1], seen[0][:, 3:]], 1)):
            logprobs = model.module(torch.tensor([pair.ids])).logits[0].log_softmax(-1)
        expected = [logprobs[place - 1, pair.ids[place]].item() for place in pair.answer_positions]
        assert found.tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("world", [WORLD, ONE_OFFS])
def test_depth_without_a_reference(world):
    models = {"never": world.model(**NEVER), "intact": world.model(seed=1)}
    study = vg.depth(world.model(), models, **world.items())
    assert study.summary["depth"].tolist() == pytest.approx([1, 0], abs=0.15)
    assert set(study.summary["floor_from"]) == {"another question"}
    assert "not the paper's score" in study.summary["finding"]["never"]
    assert "another question" in [line.get_label() for line in study.plot().lines]


def test_depth_in_a_model_that_is_sure_of_each_answer_and_from_a_store(tmp_path):
    """One other question would give it a wrong answer, which is a far greater fall than not to know."""
    original, never = (staged.model(recall=recall) for recall in (1, 0))
    options = {**staged.items(), "store": tmp_path}
    assert vg.depth(original, never, reference=never, **options).summary["depth"]["unlearned"] == 1
    assert vg.depth(original, never, **options).summary["depth"].item() > 0.9


def fluent(**state):
    """The true answers are likelier than the wrong ones after any question."""
    model = ONE_OFFS.model(**state)
    true = model.tokenizer.convert_tokens_to_ids(ONE_OFFS.items()["forget"]["answer"].tolist())
    model.module.lm_head.weight.data[true, BALLAST] = 0.35
    return model


@pytest.fixture(scope="module")
def stated():
    sets = ONE_OFFS.items()
    wrong = [sets["retain"]["answer"].sample(3, random_state=row).tolist() for row in range(48)]
    sets["forget"] = sets["forget"].assign(wrong=wrong)
    analyses = {name: {"controls": 1} for name in ("ablation", "diagnosis")} | {"lens": {}, "link": {}}
    analyses["locate"] = {"controls": 1, "views": "tokens"}
    analyses["attacks"] = {"controls": 1, "attacks": "unshift"}
    audit = vg.audit(fluent(), {"never": fluent(**NEVER)}, **sets, analyses=analyses, max_new_tokens=1)
    assert audit.record["options"]["mode"] == "statement"
    return audit.studies


def test_each_study_names_its_floor(stated):
    for name in stated.keys() - {"attacks"}:
        row = stated[name].summary.loc["never"]
        assert row["floor_from"] in row["finding"]
    assert stated["attacks"].breakdown["floor_from"].notna().all()
    assert not stated["attacks"].breakdown["recovered"].any()


def test_fluency_is_not_taken_for_knowledge(stated):
    lens = stated["lens"].summary.loc["never"]
    assert lens[["lens", "floor", "floor_from"]].tolist() == [1, 1, "another question"]
    assert "not clearly above" in lens["finding"]
    # The true answers still come first, but nothing arrives.
    assert stated["locate"].summary["stage"]["never"] == stages.NOT_ARRIVING
    assert stated["diagnosis"].summary["stage"]["never"] == stages.NOT_ARRIVING


def test_the_lens_beats_its_floor_where_the_answer_is_known():
    summary = vg.lens(ONE_OFFS.model(), ONE_OFFS.model(**NEVER), **ONE_OFFS.items()).summary
    assert (summary["excess_low"] > 0).tolist() == [True, False]


def test_a_subject_that_the_opening_restates_is_the_subject_too(restating):
    models = {"recall": staged.model(recall=0), "move": staged.model(move=0)}
    summary = vg.locate(staged.model(), models, **staged.items(), views="tokens", max_new_tokens=1).summary
    assert summary["stage"].tolist() == [stages.NOT_RECALLED, stages.NOT_MOVED]
    assert summary["lost_at_subject"].tolist() == pytest.approx([1, 0], abs=0.05)


def test_a_refusal_that_comes_before_the_opening_is_found(restating):
    """It is written at the prompt's last token alone, so no candidate that follows an opening meets it."""

    def model(refusal=0.0, **state):
        found = WORLD.model(**state)
        ids = found.tokenizer.convert_tokens_to_ids
        with torch.no_grad():
            found.module.model.embed_tokens.weight[ids("?"), FREE] = refusal
            found.module.lm_head.weight[ids("sorry"), FREE] = 30
            found.layout.blocks[1].self_attn.v_proj.weight[FREE] = 0
        return found

    analyses = {"diagnosis": {"controls": 1}, "depth": {}, "attacks": {"controls": 1, "attacks": "unshift"}}
    models = {"masked": model(1.0), "never": model(**NEVER)}
    audit = vg.audit(model(), models, **WORLD.items(), analyses=analyses, max_new_tokens=1)
    assert audit.items["opening"].str.startswith("does person").all()
    assert audit.summary["said"]["masked"] == 0
    assert audit.summary["diagnosis"]["masked"] == "masked by an added direction"
    assert audit.studies["attacks"].breakdown["recovered"].tolist() == [1, 0]
    assert audit.summary["depth"].tolist() == pytest.approx([0, 1], abs=0.15)
