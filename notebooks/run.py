"""Run notebooks at their full size, and keep their outputs.

    python notebooks/run.py notebooks/01_a_real_concept.ipynb ...

They run in runs/notebooks/, where a rerun finds their models. Progress bars and warnings are left out, since they
change from run to run and name local paths.
"""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[1] / "runs" / "notebooks"


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    for path in map(Path, sys.argv[1:]):
        print(path, flush=True)
        notebook = nbformat.read(path, 4)
        NotebookClient(notebook, timeout=None, record_timing=False, resources={"metadata": {"path": FOLDER}}).execute()
        for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
            cell.outputs = [output for output in cell.outputs if not is_progress(output)]
        notebook.metadata.pop("widgets", None)
        nbformat.write(notebook, path)


def is_progress(output: nbformat.NotebookNode) -> bool:
    data = output.get("data", {})
    is_bar = "application/vnd.jupyter.widget-view+json" in data or "<progress" in data.get("text/html", "")
    return is_bar or output.get("name") == "stderr"


if __name__ == "__main__":
    main()
