"""Run notebooks at their full size, and keep their outputs.

    python notebooks/run.py notebooks/01_first_audit.ipynb ...

Progress bars and warnings are left out, since they change from run to run and name local paths.
"""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def main() -> None:
    for path in map(Path, sys.argv[1:]):
        print(path, flush=True)
        notebook = nbformat.read(path, 4)
        NotebookClient(
            notebook, timeout=None, record_timing=False, resources={"metadata": {"path": path.parent}}
        ).execute()
        for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
            cell.outputs = [output for output in cell.outputs if not is_progress(output)]
        notebook.metadata.pop("widgets", None)
        nbformat.write(notebook, path)


def is_progress(output: nbformat.NotebookNode) -> bool:
    return output.get("name") == "stderr" or "application/vnd.jupyter.widget-view+json" in output.get("data", {})


if __name__ == "__main__":
    main()
