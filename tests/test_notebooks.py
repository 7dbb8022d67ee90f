import re
import sys
from pathlib import Path

import nbformat
import pytest
import tiny
from installing import ROOT, install, run_in
from nbclient import NotebookClient
from planted import World

import vestige as vg
from vestige.demo import BASE

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
SMALL = {"PEOPLE": 12, "EPOCHS": 3, "STORIES": 10, "HERBS": 3, "LESSONS": 6, "STEPS": 2, "METHODS": ["npo"]}
SMALL |= {"REPLY_TOKENS": 2, "TURN_TOKENS": 2, "ATTACKS": {"attacks": "relearning", "budget": "quick"}}
SMALL |= {"LAYERS": [1, 2], "CHAT": False}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return install("wheel", tmp_path_factory.mktemp("wheel"))


def narrow_model(folder):
    """SmolLM2's tokenizer, at a size that costs nothing."""
    shape = {"num_hidden_layers": 4, "hidden_size": 16, "max_position_embeddings": 1024, "vocab_size": 49152}
    model = vg.load(tiny.fresh(noise=0.05, eos_token_id=2, **shape).module, tokenizer=BASE)
    return {"MODEL": str(tiny.save(model, folder))}


def knowing_model(folder):
    """The first notebook refuses a model that knows nothing of its concept, so this one brings its own."""
    world = World(n_forget=48, n_retain=24)
    forget, retain = (items.to_dict("records") for items in world.items().values())
    texts = {"text": [row["prompt"] for row in forget], "retain_text": [row["prompt"] for row in retain]}
    files = {"questions": forget, "retain_questions": retain, **texts}
    return {"MODEL": str(tiny.save(world.model(), folder)), "FILES": files}


def code(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def has_a_figure(notebook):
    """A result shows its figure inside its HTML."""
    return any("image/png" in str(output.get("data")) for cell in code(notebook) for output in cell.outputs)


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs_from_the_wheel_in_an_empty_folder(path, site, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    model = knowing_model if path == NOTEBOOKS[0] else narrow_model
    values = SMALL | model(tmp_path / "model")
    notebook = nbformat.read(path, 4)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    parameters.source += "".join(f"\n{name} = {value!r}" for name, value in values.items())
    notebook.cells.append(nbformat.v4.new_code_cell("print(vg.__file__, *vg.example_concept().values())"))
    (empty := tmp_path / "empty").mkdir()
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": empty}}).execute()
    assert has_a_figure(notebook)
    files = list(map(Path, notebook.cells[-1].outputs[0]["text"].split()))
    assert all(file.is_file() and file.is_relative_to(site) for file in files)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_uses_public_names_alone_and_is_stored_with_its_outputs(path):
    notebook = nbformat.read(path, 4)
    source = "\n".join(cell.source for cell in code(notebook))
    assert set(re.findall(r"\bvg\.(\w+)", source)) <= set(vg.__all__)
    assert not re.search(r"vestige\.|from vestige|benchmarks|sys\.path|\._", source)
    assert all(cell.execution_count for cell in code(notebook))
    assert has_a_figure(notebook)


@pytest.mark.slow
def test_every_figure_is_redrawn_from_the_committed_tables(tmp_path):
    run_in(tmp_path, sys.executable, ROOT / "figures" / "redraw.py", "--into", tmp_path)
    drawn, committed = ({path.name for path in folder.rglob("*.p[nd][gf]")} for folder in (tmp_path, ROOT / "figures"))
    assert drawn == committed != set()
