from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_at_a_small_size(path, tmp_path, monkeypatch):
    monkeypatch.setenv("VESTIGE_SMALL", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    folder = tmp_path / "notebooks"
    folder.mkdir()
    notebook = NotebookClient(nbformat.read(path, 4), timeout=600, resources={"metadata": {"path": folder}}).execute()
    assert any("image/png" in out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", []))
