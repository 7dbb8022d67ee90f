"""Vestige replaces only what it wrote, and a finished result stays whole until its successor is finished."""

import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from planted import World
from safetensors.torch import save_file

import vestige as vg
from vestige.activations.files.ownership import working_in
from vestige.analyses.report.drawing import Drawn

WORLD = World(n_forget=24, n_retain=12)
RELEASED = Path(__file__).parents[2] / "released"
TABLE = pd.DataFrame({"reply": ["Paris", "Rome"], "label": ["", ""]})


@dataclass(frozen=True)
class Step(vg.Analysis):
    name: str
    work: Callable[[], object] = float

    def measure(self, model, context):
        self.work()
        return 1.0

    def summarise(self, measurements, context):
        return pd.DataFrame({"score": measurements})


def raising(error):
    def work():
        raise error

    return work


def run(out, *analyses, **options):
    options = WORLD.items() | {"analyses": analyses, "out": out, "store": False, "layers": [2]} | options
    return vg.audit(WORLD.model(), {"u": WORLD.model(refuse=True)}, **options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def is_complete(folder):
    return json.loads((folder / "audit.json").read_text())["complete"]


@pytest.fixture(scope="module", autouse=True)
def no_drawing():
    with pytest.MonkeyPatch.context() as patch:
        drawn = [Drawn(name, {"png": b"png", "pdf": b"pdf"}, None) for name in ("layers", "behaviour")]
        patch.setattr("vestige.analyses.report.figures.draw_all", lambda _: drawn)
        yield


@pytest.fixture(scope="module")
def saved(tmp_path_factory, no_drawing):
    run(folder := tmp_path_factory.mktemp("saved"), Step("first"))
    return folder


@pytest.fixture
def out(saved, tmp_path):
    return Path(shutil.copytree(saved, tmp_path / "out"))


@pytest.mark.parametrize(
    ("name", "earlier", "message"),
    [
        ("comparison.tex", False, "no audit wrote"),
        ("studies/second/summary.csv", True, "no audit wrote"),
        ("figures/steps.pdf", True, "no audit wrote"),
        ("summary.tex", True, "has changed"),
        ("figures/layers.pdf", True, "has changed"),
    ],
)
def test_a_user_s_file_is_refused_before_any_work(out, name, earlier, message):
    out = out if earlier else out / "paper"
    (out / name).parent.mkdir(parents=True, exist_ok=True)
    (out / name).write_text("mine")
    before = contents(out)
    with pytest.raises(FileExistsError, match=message):
        run(out, Step("second", lambda: pytest.fail("the work began")))
    assert contents(out) == before


def test_an_input_is_not_replaced(out):
    with pytest.raises(FileExistsError, match="is an input"):
        run(out, Step("second", str(out / "items.csv")))
    study = out / "study"
    vg.open_audit(out).studies["first"].save(study)
    with pytest.raises(FileExistsError, match="is an input"):
        vg.lens(WORLD.model(), WORLD.model(), forget=study / "summary.csv", retain=WORLD.items()["retain"], out=study)


def test_a_file_that_comes_during_the_run_and_the_result_both_stay(out):
    with pytest.raises(FileExistsError, match="has changed") as raised:
        run(out, Step("second", lambda: (out / "summary.tex").write_text("mine")))
    assert (out / "summary.tex").read_text() == "mine"
    assert str(out / "new") in raised.value.__notes__[0]
    assert [list(vg.open_audit(folder).studies) for folder in (out, out / "new")] == [["first"], ["second"]]


def test_stopped_and_failed_reruns_leave_the_finished_audit_until_one_finishes(out):
    before = contents(out)
    with pytest.raises(ValueError, match="no good") as raised:
        run(out, Step("second"), Step("third", raising(ValueError("no good"))))
    assert str(out / "unfinished") in raised.value.__notes__[0]
    models = iter(range(1))
    with pytest.raises(KeyboardInterrupt):
        run(out, Step("first", lambda: next(models, None) is None and raising(KeyboardInterrupt)()))
    assert contents(out).items() >= before.items()
    partial = vg.open_audit(out / "unfinished")
    assert (list(partial.studies), partial.record["unfinished"]) == (["second"], ["third analysis"])
    assert "it lacks the first analysis" in repr(vg.open_audit(out / "unfinished-2"))
    assert [is_complete(folder) for folder in (out, out / "unfinished", out / "unfinished-2")] == [True, False, False]
    run(out)
    assert (is_complete(out), vg.open_audit(out).studies) == (True, {})
    assert [path.name for path in out.iterdir() if path.is_dir() and path.name not in ("figures", "tables")] == []


@pytest.mark.parametrize("stop", [2, 27, 35, 48])
def test_a_save_that_is_stopped_at_any_rename_leaves_one_whole_result(out, stop, monkeypatch):
    old = vg.open_audit(out)
    new = replace(old, summary=old.summary.assign(said=0.5), items=old.items.assign(reply="new"))
    renames = iter(range(stop))
    with monkeypatch.context() as patch:
        for name, rename in (("rename", os.rename), ("replace", os.replace)):
            patch.setattr(os, name, lambda *paths, rename=rename: (next(renames), rename(*paths)))
        with pytest.raises((StopIteration, RuntimeError)):
            new.save(out)
    opened = vg.open_audit(out)
    expected = old if stop == 2 else new
    assert opened.summary["said"].tolist() == expected.summary["said"].tolist()
    assert opened.items["reply"].tolist() == expected.items["reply"].tolist()
    old.save(out)
    assert not [*out.glob(".vestige-next*"), *out.glob("earlier*")]


def test_a_released_audit_has_no_checksums_so_it_is_kept_beside_its_successor(saved, tmp_path):
    out = Path(shutil.copytree(RELEASED / "877d22d" / "audit", tmp_path / "out"))
    (out / "summary.tex").write_text("mine")
    with pytest.warns(UserWarning, match="kept in .*earlier"):
        vg.open_audit(saved).save(out)
    assert (out / "earlier" / "summary.tex").read_text() == "mine"
    assert [list(vg.open_audit(one).studies) for one in (out, out / "earlier")] == [["first"], ["lens", "recovery"]]


def test_a_folder_takes_one_run_at_a_time(tmp_path):
    with working_in(tmp_path), pytest.raises(BlockingIOError, match="another run"):
        vg.lens(WORLD.model(), WORLD.model(), **WORLD.items(), out=tmp_path)
    with working_in(tmp_path):
        assert not (tmp_path / "study.json").exists()


def test_the_error_of_a_user_s_analysis_is_recorded_without_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("OTHER_API_KEY", "sk-first-0123456789")
    told = f"sk-first-0123456789 hf_{'a' * 34} https://me:hunter2@example.org/v1?api_key=third&page=2"
    with pytest.raises(ValueError, match="hunter2"):
        run(tmp_path, Step("first", raising(ValueError(told))))
    shown = "[redacted] [redacted] https://[redacted]@example.org/v1?api_key=[redacted]&page=2"
    assert f"The first analysis failed: {shown}" in vg.open_audit(tmp_path).record["notes"]
    assert not [path for path, data in contents(tmp_path).items() if b"hunter2" in data or b"sk-first" in data]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["t.csv", "t.tex", "t.parquet"])
def test_an_export_replaces_only_an_unedited_export(name, tmp_path):
    path = tmp_path / name
    path.write_text("mine")
    with pytest.raises(FileExistsError, match="did not write"):
        vg.export(TABLE, path)
    first = vg.export(TABLE, path, overwrite=True).read_bytes()
    assert vg.export(TABLE[:1], path).read_bytes() != first
    path.write_bytes(labelled := path.read_bytes().replace(b"Paris", b"Parma"))
    with pytest.raises(FileExistsError, match="has changed"):
        vg.export(TABLE, path)
    assert contents(tmp_path) == {path: labelled}


@pytest.mark.parametrize("name", ["t.csv", "t.tex", "t.parquet"])
def test_an_export_with_no_receipt_is_kept_beside_its_successor(name, tmp_path):
    first = vg.export(TABLE, tmp_path / name).read_bytes()
    (tmp_path / f".{name}.vestige").unlink()
    with pytest.raises(FileExistsError, match="did not write"):
        vg.export(TABLE.assign(more=1), tmp_path / name)
    with pytest.warns(UserWarning, match="kept as"):
        assert vg.export(TABLE[:1], tmp_path / name).read_bytes() != first
    assert (tmp_path / "earlier" / name).read_bytes() == first


@pytest.mark.filterwarnings("error")
def test_a_stored_receipt_still_vouches_for_its_file(tmp_path):
    shutil.copytree(RELEASED / "receipt-1", tmp_path, dirs_exist_ok=True)
    assert len(pd.read_csv(vg.export(TABLE.assign(more=1), tmp_path / "table.csv")).columns) == 3


def test_a_direction_replaces_only_a_direction(tmp_path):
    direction = vg.open_direction(RELEASED / "877d22d" / "direction.safetensors")
    save_file({"weight": torch.ones(2)}, tmp_path / "model.safetensors")
    with pytest.raises(FileExistsError, match="no Vestige direction"):
        direction.save(tmp_path / "model.safetensors")
    direction.save(tmp_path / "d.safetensors")
    replace(direction, method="other").save(tmp_path / "d.safetensors")
    assert vg.open_direction(tmp_path / "d.safetensors").method == "other"


def test_a_second_audit_is_refused_and_the_first_goes_on(tmp_path):
    def second():
        with pytest.raises(BlockingIOError, match="another run"):
            run(tmp_path)

    run(tmp_path, Step("first", second))
    assert list(vg.open_audit(tmp_path).studies) == ["first"]
