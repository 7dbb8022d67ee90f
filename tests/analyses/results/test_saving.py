"""Nothing that finished is lost, and two saves never mix."""

import os
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
from planted import World

import vestige as vg
from vestige.activations.files.atomic import replacing
from vestige.analyses.results import folders
from vestige.analyses.studies import depth

WORLD = World(n_forget=24, n_retain=12)


@pytest.fixture(scope="module")
def audit():
    return vg.audit(WORLD.model(), WORLD.model(refuse=True), **WORLD.items(), seed=np.int64(1))


@pytest.mark.parametrize("fault", [TimeoutError, MemoryError, KeyboardInterrupt])
@pytest.mark.usefixtures("unrendered")
def test_the_audit_and_each_analysis_are_saved_as_they_end(fault, tmp_path, monkeypatch):
    def fail(*_):
        raise fault("too slow")

    monkeypatch.setattr(depth, "depth_scores", fail)
    options = {"reference": WORLD.reference(), "analyses": ["lens", "depth", "directions"], "out": tmp_path}
    with pytest.raises(fault) as raised:
        vg.audit(WORLD.model(), WORLD.model(refuse=True), **WORLD.items(), **options)
    saved = vg.open_audit(tmp_path)
    assert saved.summary["verdict"].tolist() == ["hidden"]
    if fault is KeyboardInterrupt:
        assert list(saved.studies) == ["lens"]
    else:
        assert list(saved.studies) == list(raised.value.audit.studies) == ["lens", "directions"]
        assert "The depth analysis failed: too slow" in saved.record["notes"]


def test_a_second_save_waits_for_the_first(audit, tmp_path, monkeypatch):
    other = replace(audit, summary=audit.summary.assign(said=0.5), items=audit.items.assign(reply="other"))
    second = threading.Thread(target=other.save, args=[tmp_path])
    waited = []

    def pausing(path):
        if path.name == "items.parquet" and not waited:
            waited.append(True)
            second.start()
            second.join(5)
            waited.append(second.is_alive())
        return replacing(path)

    monkeypatch.setattr("vestige.analyses.report.figures.draw_all", lambda _: [])
    monkeypatch.setattr("vestige.analyses.report.page.render", lambda *_: "")
    monkeypatch.setattr(folders, "replacing", pausing)
    audit.save(tmp_path)
    second.join()
    assert waited == [True, True]
    opened = vg.open_audit(tmp_path)
    assert (opened.summary["said"].iloc[0], set(opened.items["reply"])) == (0.5, {"other"})
    assert opened.record["options"]["seed"] == 1


@pytest.mark.slow
@pytest.mark.usefixtures("unrendered")
def test_a_folder_that_is_saved_again_while_it_is_read_is_refused(audit, tmp_path, monkeypatch):
    audit.save(tmp_path)
    read = folders.with_lists
    monkeypatch.setattr(folders, "with_lists", lambda table: audit.save(tmp_path) and read(table))
    with pytest.raises(OSError, match="saved again"):
        vg.open_audit(tmp_path)


def test_a_dead_process_s_scratch_files_go_and_a_live_one_s_stay(tmp_path):
    killed = "import os, sys, pathlib, vestige.activations.files.atomic as f\n"
    killed += "with f.replacing(pathlib.Path(sys.argv[1])) as scratch: scratch.touch(); os._exit(9)"
    with replacing(tmp_path / "first") as live:
        live.touch()
        assert subprocess.run([sys.executable, "-c", killed, tmp_path / "second"], env=os.environ).returncode == 9
        assert len(list(tmp_path.glob(".*.partial"))) == 2
        folders.remove_abandoned(tmp_path)
        assert list(tmp_path.glob(".*.partial")) == [live]


def test_long_names_that_differ_in_the_middle_get_labels_that_differ():
    names = [f"olmo-2-7b-instruct-{method}-forget05-seed-0" for method in ("npo", "rmu")]
    audit = vg.audit(WORLD.model(), dict.fromkeys(names, WORLD.model(refuse=True)), **WORLD.items(), analyses=["lens"])
    for ax in (audit.plot_layers(), audit.plot_behaviour(), audit.studies["lens"].plot()):
        labels = [text.get_text().replace("\n", "") for text in ax.get_legend().get_texts()]
        assert [name in label for name, label in zip(names, labels[-2:], strict=True)] == [True, True]
