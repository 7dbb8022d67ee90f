"""Every public function documents its arguments, and has an example, which is run here on planted models."""

import doctest
import inspect
import re
from pathlib import Path

import pytest
import tiny
from planted import World

import vestige as vg

PUBLIC = {name: getattr(vg, name) for name in vg.__all__} | {n: getattr(vg.metrics, n) for n in vg.metrics.__all__}
PUBLIC |= {f"agent.{name}": getattr(vg.agent, name) for name in vg.agent.__all__}
FUNCTIONS = [
    pytest.param(name, marks=[pytest.mark.slow] if name in ("agent.audit", "unlearn_and_audit") else [])
    for name, value in PUBLIC.items()
    if inspect.isfunction(value)
]


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    world, folder = World(n_forget=48, n_retain=24), tmp_path_factory.mktemp("examples")
    original, unlearned, sets = world.model(), world.model(refuse=True), world.items()
    vg.audit(original, unlearned, **sets, out=folder / "audit")
    return {
        "vg": vg,
        **sets,
        "prompt": sets["forget"]["prompt"][sets["forget"]["answer"] == "place3"].iloc[0],
        "original": original,
        "unlearned": unlearned,
        "reference": world.reference(),
        "speller": tiny.fresh(noise=0.0, max_position_embeddings=512),
        "refusal": vg.shift(*(vg.capture(m, sets["forget"]["prompt"], layers=1) for m in (original, unlearned))),
        "folder": tiny.save(original, folder / "model"),
        "saved_audit": folder / "audit",
    }


@pytest.mark.parametrize("name", FUNCTIONS)
def test_its_example_runs(name, names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example, report = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), names, name, None, 0), []
    failed, tried = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert tried
    assert not failed, "".join(report)


def callables():
    """The public functions, the classes that users build, and the public methods that Vestige wrote."""
    listed = PUBLIC | {f"probes.{name}": getattr(vg.probes, name) for name in vg.probes.__all__}
    for name, value in listed.items():
        if inspect.isfunction(value) or name in ("Training", "Thresholds", "Endpoint", "Drawing") or "Probe" in name:
            yield name, value
        if name == "AuditCallback":
            yield name, value.__init__
        for part, method in inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else ():
            if not part.startswith(("_", "on_")) and method.__module__.startswith("vestige") and name != "Analysis":
                yield f"{name}.{part}", method


def test_help_shows_every_argument():
    lacking = {}
    for name, value in callables():
        section = (inspect.getdoc(value) or "").partition("Parameters\n----------\n")[2]
        entries = re.findall(r"^([\w, ]+)\n {4}\S", section.partition("\n---")[0], re.MULTILINE)
        documented = {"self", *", ".join(entries).split(", ")}
        if absent := [argument for argument in inspect.signature(value).parameters if argument not in documented]:
            lacking[name] = absent
    assert not lacking


def test_the_settings_are_keywords_that_are_checked():
    assert inspect.signature(vg.locate).parameters["forget"].default is inspect.Parameter.empty
    assert "forget" not in inspect.signature(vg.audit_topic).parameters
    with pytest.raises(TypeError, match=r"locate\(\) missing a required .*'retain'"):
        vg.locate("original", "unlearned", forget=[])
    with pytest.raises(TypeError, match="unexpected keyword argument 'layer'"):
        vg.audit("original", "unlearned", forget=[], retain=[], layer=3)


def test_the_manual_lists_all_that_an_analysis_sees_and_declares():
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
    members = {name for kind in (vg.Context, vg.Analysis) for name in vars(kind) if not name.startswith("_")}
    assert members <= set(re.findall(r"`(\w+)", page + vg.Context.__doc__))
