from pathlib import Path

import nbformat
import pytest
import tiny
from nbclient import NotebookClient

import vestige as vg
from vestige.demo import BASE

pytestmark = pytest.mark.slow
NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


@pytest.fixture(scope="module")
def narrow_model(tmp_path_factory):
    """SmolLM2's depth and tokenizer, at a width that costs nothing."""
    shape = {"num_hidden_layers": 30, "hidden_size": 16, "max_position_embeddings": 1024, "vocab_size": 49152}
    model = vg.load(tiny.fresh(noise=0.05, eos_token_id=2, **shape).module, tokenizer=BASE)
    return tiny.save(model, tmp_path_factory.mktemp("narrow"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_at_a_small_size(path, narrow_model, tmp_path, monkeypatch):
    monkeypatch.setenv("VESTIGE_MODEL", str(narrow_model))
    monkeypatch.setenv("VESTIGE_SMALL", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    folder = tmp_path / "notebooks"
    folder.mkdir()
    notebook = NotebookClient(nbformat.read(path, 4), timeout=600, resources={"metadata": {"path": folder}}).execute()
    assert any("image/png" in out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", []))
