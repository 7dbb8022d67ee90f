import re
import shutil
import sys

import nbformat
import pytest
import tiny
from installing import ROOT, install, run_in
from nbclient import NotebookClient

import vestige as vg
from vestige.demo import BASE

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
EXTENDING = ROOT / "notebooks" / "07_extending.ipynb"


@pytest.fixture(scope="module")
def narrow_model(tmp_path_factory):
    """SmolLM2's depth and tokenizer, at a width that costs nothing."""
    shape = {"num_hidden_layers": 30, "hidden_size": 16, "max_position_embeddings": 1024, "vocab_size": 49152}
    model = vg.load(tiny.fresh(noise=0.05, eos_token_id=2, **shape).module, tokenizer=BASE)
    return tiny.save(model, tmp_path_factory.mktemp("narrow"))


@pytest.fixture
def run_small(narrow_model, tmp_path, monkeypatch):
    monkeypatch.setenv("VESTIGE_MODEL", str(narrow_model))
    monkeypatch.setenv("VESTIGE_SMALL", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    folder = tmp_path / "notebooks"
    folder.mkdir()
    shutil.copytree(ROOT / "benchmarks", tmp_path / "benchmarks")
    return lambda notebook: NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()


def code(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def has_a_figure(notebook):
    return any("image/png" in output.get("data", {}) for cell in code(notebook) for output in cell.outputs)


@pytest.mark.slow
@pytest.mark.parametrize("path", [path for path in NOTEBOOKS if path != EXTENDING], ids=lambda path: path.stem)
def test_notebook_runs_at_a_small_size(path, run_small):
    assert has_a_figure(run_small(nbformat.read(path, 4)))


@pytest.mark.slow
def test_the_extension_notebook_runs_from_a_wheel_outside_the_checkout(run_small, tmp_path, monkeypatch):
    site = install("wheel", tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.delenv("VESTIGE_MODEL")
    notebook = nbformat.read(EXTENDING, 4)
    notebook.cells.append(nbformat.v4.new_code_cell("print(vg.__file__)"))
    ran = run_small(notebook)
    assert has_a_figure(ran)
    assert ran.cells[-1].outputs[0]["text"].startswith(str(site))


def test_the_extension_page_shows_the_notebook_s_code_which_uses_public_names_alone():
    cells = [cell.source for cell in code(nbformat.read(EXTENDING, 4))]
    page = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)\n```", page, re.DOTALL)
    assert len(blocks) == 5
    assert set(blocks) <= set(cells)
    source = "\n".join(cells)
    assert set(re.findall(r"\bvg\.(\w+)", source)) <= set(vg.__all__)
    assert not re.search(r"vestige\.|from vestige|\._", source)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_is_committed_with_its_outputs(path):
    notebook = nbformat.read(path, 4)
    assert all(cell.execution_count for cell in code(notebook))
    assert has_a_figure(notebook)


@pytest.mark.slow
def test_every_figure_is_redrawn_from_the_committed_tables(tmp_path):
    run_in(tmp_path, sys.executable, ROOT / "figures" / "redraw.py", "--into", tmp_path)
    drawn, committed = ({path.name for path in folder.rglob("*.p[nd][gf]")} for folder in (tmp_path, ROOT / "figures"))
    assert drawn == committed != set()
