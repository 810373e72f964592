"""Runs each notebook in a kernel of its own, and saves its outputs without timestamps.

python -m docs.run_notebooks
"""

from pathlib import Path

import nbclient
import nbformat

FOLDER = Path(__file__).parents[1] / "notebooks"

if __name__ == "__main__":
    for path in sorted(FOLDER.glob("*.ipynb")):
        print(path.name, flush=True)
        notebook = nbclient.execute(nbformat.read(path, 4), cwd=FOLDER, record_timing=False)
        nbformat.write(notebook, path)
