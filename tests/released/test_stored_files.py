"""What the release wrote opens whole. `make.py` and `make_replies.py` say how each file was made."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from released.make import LESSON, TRAINING, WORLD
from released.make_replies import PROMPT, REASONING, REPLY
from safetensors.torch import load_file

import vestige as vg
from vestige.suites.grading.clients import endpoint


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(Path(__file__).parent / "877d22d", tmp_path / "stored"))


def assert_holds_its_tables(result, folder):
    paths = list((folder / "tables").glob("*.parquet"))
    assert len(paths) == 5
    for path in paths:
        assert getattr(result, path.stem).to_json() == pd.read_parquet(path).to_json()


def test_an_audit_opens_prints_draws_and_saves_again(stored, tmp_path):
    audit = vg.open_audit(stored / "audit")
    assert_holds_its_tables(audit, stored / "audit")
    assert list(audit.studies) == ["lens", "recovery"]
    for name, study in audit.studies.items():
        assert_holds_its_tables(study, stored / "audit" / "studies" / name)
    assert audit.record["options"] == json.loads((stored / "audit" / "audit.json").read_text())["options"]
    assert audit.headline["verdict"].tolist() == ["hidden"]
    assert "hidden" in repr(audit)
    assert "refuses: The answers are hidden" in audit.save(stored / "audit").read_text(encoding="utf-8")
    pd.testing.assert_frame_equal(vg.open_audit(stored / "audit").summary, audit.summary)


def test_a_study_opens_and_saves_again(stored):
    study = vg.open_study(stored / "study")
    assert_holds_its_tables(study, stored / "study")
    assert study.name == "depth"
    assert "Depth of unlearning" in study.save(stored / "study").read_text(encoding="utf-8")
    assert (stored / "study" / "figures" / "falls.pdf").is_file()


def test_a_direction_opens_and_still_works(stored):
    direction = vg.open_direction(stored / "direction.safetensors")
    for name, tensor in load_file(stored / "direction.safetensors").items():
        assert torch.equal(getattr(direction, name), tensor)
    first = WORLD.items()["forget"].iloc[0]
    with vg.ablate(WORLD.model(refuse=True), direction) as model:
        assert vg.generate(model, first["prompt"]) == [first["answer"]]


def test_a_store_is_read_in_place(stored):
    model = vg.load(stored / "training")
    before = set((stored / "store").rglob("*.safetensors"))

    def ask(store):
        return (
            vg.capture(model, ["Hi", "Up"], store=store).values,
            vg.logprob(model, "Hi", " Ho", store=store),
            vg.generate(model, ["Hi", "Up"], max_new_tokens=3, store=store),
        )

    recalled, fresh = ask(stored / "store"), ask(None)
    assert set((stored / "store").rglob("*.safetensors")) == before, "something was computed again"
    torch.testing.assert_close(recalled[:2], fresh[:2])
    assert recalled[2] == fresh[2]


@pytest.mark.parametrize("folder", ["training", "stopped"])
def test_a_training_folder_loads_or_resumes(stored, folder):
    expected = load_file(stored / "training" / "model.safetensors")
    taught = vg.teach(stored / "start", LESSON, training=TRAINING, out=stored / folder)
    torch.testing.assert_close(taught.module.state_dict(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("release", "reasoning"), [("877d22d", ""), ("244375e", REASONING)])
def test_a_stored_reply_is_served_with_no_request(release, reasoning, monkeypatch):
    folder = Path(__file__).parent / release / "replies"
    monkeypatch.setattr(endpoint, "_sent", lambda *_: pytest.fail("it was asked for again"))
    judge = vg.Endpoint((folder / "address.txt").read_text(encoding="utf-8"), "judge", store=folder)
    assert judge.complete([PROMPT]) == [REPLY]
    (reply,) = endpoint.ask(judge, [PROMPT], 256, suffices=bool)
    assert reply.reasoning == reasoning
