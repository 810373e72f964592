"""The manual's code, the notebooks and the benchmarks all run."""

import hashlib
import importlib.util
import json
import os
import re
import sys
import types
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest
import skimage.data

import dalivision
from bench import report
from bench.timing import KEEP_MEMORY
from docs import make_api
from tests.support import folders, scenarios
from tests.support.catalogue import CASES, MEAN, STD

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / f"{name}.md" for name in ("README", "CHANGELOG", "CONTRIBUTING")] + sorted(
    ROOT.glob("docs/*.md")
)
RECIPES = ROOT / "docs" / "recipes.md"


def blocks_of(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def follow_each_recipe(folder):
    os.chdir(folder)
    start, *recipes = (code for _, code in blocks_of(RECIPES))
    for recipe in recipes:
        exec(start + recipe, {"__name__": "manual"})
    print(len(recipes), "recipes ran")


@pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="the recipes extra is not installed")
def test_each_recipe_runs_with_its_library(tmp_path):
    """In a process of their own, since those libraries warn, and set much that is global."""
    folders.write_all(tmp_path)
    offline = {"HF_HUB_OFFLINE": 1, "HF_HOME": tmp_path / "hub"}
    assert "15 recipes ran" in scenarios.run(follow_each_recipe, tmp_path, **offline)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders.write_all(tmp_path)
    monkeypatch.setitem(sys.modules, "manual", types.ModuleType("manual"))  # as a saved file would be
    text, names = page.read_text(), vars(sys.modules["manual"])
    for language, code in blocks_of(page):
        if language == "python":
            if page != RECIPES:
                exec(compile(code, page.name, "exec"), names)
        elif language == "sh":  # these install things, so it is CI that runs them
            assert code.strip() in (ROOT / ".ci" / "run").read_text()
        else:
            assert language == "text"
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or re.search(
            rf"^#+ {anchor.replace('-', '.')}$", linked.read_text().replace("'", ""), re.I | re.M
        ), anchor


@pytest.mark.parametrize("name", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_the_files_that_a_page_names_exist(name):
    paths = [str(path) for folder in ("dalivision", "tests") for path in (ROOT / folder).rglob("*")]
    named = re.findall(r"`([\w/]+(?:\.py|\.cuh|\.json|/))`", (ROOT / name).read_text())
    assert named
    assert not [
        x for x in named if not any(path.endswith(f"/{x.rstrip('/')}") for path in [*paths, "/tests"])
    ]


def test_the_api_reference_is_complete_and_not_stale():
    assert {*make_api.METHODS, "transforms"} == set(dalivision.__all__)
    assert make_api.PAGE.read_text() == make_api.page(), "run python -m docs.make_api"


def test_the_compatibility_table_has_every_transform():
    table = (ROOT / "docs" / "compatibility.md").read_text()
    listed = set(re.findall(r"^\| (?:\w+\.)?(\w+)", table, re.MULTILINE))
    assert not {type(case.transform).__name__ for case in CASES} - listed


def execute(*notebooks):
    """The outputs of each one's code cells. They share a kernel, whose imports are slow."""
    reset, cells = nbformat.v4.new_code_cell("%reset -f"), [x.cells for x in notebooks]
    joined = nbformat.v4.new_notebook(cells=[])
    joined.cells = [cell for own in cells for cell in (*own, reset.copy())]
    nbclient.execute(joined, cwd=ROOT / "notebooks", kernel_name="python3", timeout=400)
    return [[cell.outputs for cell in own if cell.cell_type == "code"] for own in cells]


NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
NORMALIZING = f"""
import hashlib, json, dalivision, skimage.data
from torchvision import transforms
recipe = [transforms.ToTensor(), transforms.Normalize({MEAN}, {STD})]
result = dalivision.Compose(recipe, strict=True)(skimage.data.coffee())
print(json.dumps([hashlib.sha256(result.numpy()).hexdigest(), result.double().mean((1, 2)).tolist()]))
"""


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_is_kept_small_with_its_pictures(path):
    assert "image/jpeg" in path.read_text()
    assert path.stat().st_size < 400_000


def test_the_notebooks_run_and_a_jupyter_kernel_computes_what_a_script_and_numpy_do(capsys):
    first = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(NORMALIZING)])
    (outputs,), *others = execute(first, *(nbformat.read(path, 4) for path in NOTEBOOKS))
    assert ["image/jpeg" in str(each) for each in others] == [True] * 5
    in_kernel = json.loads(next(output.text for output in outputs if output.get("name") == "stdout"))
    exec(NORMALIZING, {})
    assert in_kernel == json.loads(capsys.readouterr().out)
    expected = (skimage.data.coffee().astype(np.float32) / 255 - np.float32(MEAN)) / np.float32(STD)
    assert in_kernel[0] == hashlib.sha256(np.ascontiguousarray(expected.transpose(2, 0, 1))).hexdigest()
    np.testing.assert_allclose(in_kernel[1], expected.mean((0, 1), dtype=np.float64), rtol=1e-9)


def test_the_report_rewrites_only_its_block_and_a_range_has_the_worst_row(tmp_path, monkeypatch):
    page, frame = tmp_path / "page.md", "before\n<!-- bench.own -n 1 -->\n{}<!-- end -->\nafter\n<!-- end -->"
    page.write_text(frame.format("old\n"))
    table = ["| Workload | Speed-up |", "|---|--:|", "| a | 9.0x |", "| b | 0.75x |", "| c | 3.0x |"]
    report.write_block(page, "bench.own -n 1", table)
    assert page.read_text() == frame.format("\n".join([*table, ""]))
    monkeypatch.setattr(report, "PERFORMANCE", page)
    monkeypatch.setattr(report, "HEADLINES", [("One", "x", "own", "a"), ("Rest", "y", "own", "others")])
    assert list(report.headlines())[2:] == ["| One | x | 9.0x |", "| Rest | y | 0.75x to 3.0x |"]


def print_a_row_of_each_benchmark():
    for command in (
        "table tiny --quick --rounds=1",
        "transforms Invert --rounds=1",
        "profile tiny",
        "recipes pil-affine --rounds=1",
        "own own-init --rounds=1",
    ):
        sys.argv = command.split()
        importlib.import_module(f"bench.{sys.argv[0]}").main()


def test_benchmarks_print_their_rows():
    output = scenarios.run(print_a_row_of_each_benchmark, **KEEP_MEMORY)
    assert len(re.findall(r"^\| (tiny|RandomInvert|pil-affine|own-init) \| \d", output, re.MULTILINE)) == 5
