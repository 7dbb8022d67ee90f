"""Every public function has an example in its docstring, which is run here on planted models."""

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


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if inspect.isfunction(value)])
def test_its_example_runs(name, names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example, report = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), names, name, None, 0), []
    failed, tried = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert tried
    assert not failed, "".join(report)


def test_the_reference_page_lists_every_public_name():
    page = (Path(__file__).parents[2] / "docs" / "reference.md").read_text(encoding="utf-8")
    assert set(PUBLIC) <= set(re.findall(r"`([\w.]+)`", page))
