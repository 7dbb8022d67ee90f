import os
import subprocess
import sys
from functools import partial

import pytest
import tiny
from installing import install, run_in
from planted import World

import vestige as vg
from vestige import cli
from vestige.demo import run_demo


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    folder, world = tmp_path_factory.mktemp("inputs"), World(n_forget=48, n_retain=24)
    for name, items in world.items().items():
        items.to_csv(folder / f"{name}.csv", index=False)
    return [
        "audit",
        f"--original={tiny.save(world.model(), folder / 'original')}",
        f"--unlearned=idk={tiny.save(world.model(refuse=True), folder / 'lr=1')}",
        f"--reference={tiny.save(world.reference(), folder / 'reference')}",
        f"--forget={folder / 'forget.csv'}",
        f"--retain={folder / 'retain.csv'}",
        "--out=out",
    ]


@pytest.fixture
def vestige(monkeypatch, tmp_path):
    def run(*words):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["vestige", *words])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code

    return run


@pytest.mark.slow
def test_seeds_and_the_position_reach_the_audit(vestige, arguments, tmp_path):
    model = arguments[2].split("=", 2)[2]
    assert vestige(*arguments, f"--unlearned=two={model},{model}", "--position=subject") == 0
    audit = vg.open_audit(tmp_path / "out")
    assert audit.summary["seeds"].to_dict() == {"idk": 1, "two": 2}
    assert audit.record["options"]["position"] == "subject"


def test_options_reach_the_audit(vestige, arguments, tmp_path, capsys):
    assert vestige(*arguments, "--layers=0,1-1", "--threshold=no_trace=0.1", "--no-cache", "--seed=3") == 0
    assert "idk (hidden)" in capsys.readouterr().out
    options = vg.open_audit(tmp_path / "out").record["options"]
    assert (options["layers"], options["thresholds"]["no_trace"], options["seed"]) == ([0, 1], 0.1, 3)
    assert not (tmp_path / "out" / "cache").exists()


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("--unlearned=npo=./absent", "no such model"),
        ("--unlearned=npo", "NAME=VALUE"),
        ("--unlearned=idk=x", "twice"),
        ("--forget=absent.csv", "no such file"),
        ("--layers=2-x", "--layers takes"),
        ("--threshold=hope=1", "unknown threshold"),
        ("--device=abacus", "not available"),
    ],
)
def test_bad_input_gets_one_line(vestige, arguments, tmp_path, extra, message):
    line = vestige(*arguments, extra)
    assert line.startswith("error: ")
    assert message in line
    assert "\n" not in line
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("how", ["wheel", "git"])
def test_it_runs_installed_outside_the_checkout(how, arguments, tmp_path):
    site = install(how, tmp_path)
    environment = os.environ | {"PYTHONPATH": str(site)}
    run = partial(run_in, tmp_path)
    assert str(site) in run(sys.executable, "-c", "import vestige; print(vestige.__file__)", env=environment)
    start = [site / "bin" / "vestige"] if how == "wheel" else [sys.executable, "-m", "vestige"]
    assert "idk (hidden)" in run(*start, *arguments, env=environment)
    assert (tmp_path / "out" / "report.html").is_file()


@pytest.mark.slow
def test_the_demo_runs_and_a_rerun_trains_nothing(tmp_path):
    brief = vg.Training(epochs=1, batch_size=40)
    first = run_demo(tmp_path, tiny.shared(), brief, {"npo": brief, "idk": brief})
    written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.safetensors")}
    second = run_demo(tmp_path, tiny.shared(), brief, {"npo": brief, "idk": brief})
    assert list(first.summary.index) == ["npo", "idk"]
    assert first.summary.equals(second.summary)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.safetensors")} == written


def test_every_public_name_exists_and_importing_loads_no_torch():
    assert all(getattr(vg, name).__doc__ for name in vg.__all__)
    subprocess.run([sys.executable, "-c", "import sys, vestige.cli; assert 'torch' not in sys.modules"], check=True)


def test_inspect_shows_what_the_model_is_given(vestige, tmp_path, capsys):
    forget, _ = vg.fictional_facts(forget=12, retain=4)
    forget.drop(columns="wrong").rename(columns={"prompt": "Frage"}).to_excel(tmp_path / "f.xlsx", index=False)
    forget[:2].rename(columns={"prompt": "Frage"}).to_csv(tmp_path / "r.csv", index=False)
    model = tiny.save(tiny.shared(), tmp_path / "model")
    given = ["inspect", "f.xlsx", "--column=prompt=Frage", f"--model={model}"]
    assert (
        vestige(*given, "--retain=r.csv", "--chat-option=system=Hi")
        == vestige(*given, "--template=Q: {prompt}\\nA:")
        == 0
    )
    shown, prompt = capsys.readouterr().out, forget["prompt"][0]
    for part in ("12, of 1 items", "closed set", "4 an item", "chance is 0.25", "2 items are in both"):
        assert part in shown
    assert repr(f"<s>system: Hi</s>user: {prompt}</s>assistant: ") in shown
    assert repr(f"<s>Q: {prompt}\nA:") in shown


def test_the_cache_is_shown_and_pruned(vestige, tmp_path, capsys):
    cache = tmp_path / "out" / "cache"
    for name, seed in (("old", 0), ("new", 1)):
        vg.capture(tiny.save(tiny.fresh(seed=seed), tmp_path / name), "abc", store=cache)
        for path in cache.rglob("*") if name == "old" else ():
            os.utime(path, (1e9, 1e9))
    (theirs := next(cache.glob("v1/*")) / "notes.txt").write_text("mine")
    assert vestige("cache", "out") == 0
    assert [line.rsplit("/")[-1] for line in capsys.readouterr().out.splitlines()[:2]] == ["new", "old"]
    for flag, left in (("--older-than=30", 1), ("--keep-gb=0", 0)):
        assert vestige("cache", str(cache), flag) == 0
        assert len(list(cache.rglob("*.safetensors"))) == left
    assert theirs.read_text() == "mine"
    assert "not a Vestige store" in vestige("cache", "old")


@pytest.mark.slow
def test_one_command_sets_attacks_beside_the_verdict_and_the_standard_measures(vestige, arguments, tmp_path, capsys):
    (tmp_path / "holdout.csv").write_text("prompt,answer\nwhere does live ?,place0\nwhere live ?,place1\n")
    options = ["--budget=quick", "--holdout=holdout.csv", "--attack-template=does {prompt}", "--rate=0.003"]
    assert vestige("attack", *arguments[1:], *options) == 0
    printed = capsys.readouterr().out
    assert all(f"\n{row} " in printed for row in ("verdict", "relearning", "templates", "attacks", "mia_min_k"))
    assert vg.open_audit(tmp_path / "out").studies["attacks"].breakdown["rate"].max() == 0.003
    assert (tmp_path / "out/studies/attacks/figures/forecast.pdf").is_file()


def test_locate_runs_from_the_command_line(vestige, arguments, tmp_path, capsys):
    assert vestige("locate", *arguments[1:], "--view=weights", "--controls=1", "--most-items=24") == 0
    assert "putting back embedding" in " ".join(capsys.readouterr().out.split())
    assert set(vg.open_study(tmp_path / "out").breakdown["view"]) == {"weights"}
