"""`dalivision check`."""

import re
import subprocess
import sys

import pytest

from dalivision._cli import check
from dalivision._cli.main import main
from tests.support.inputs import as_pil, photo
from tests.support.videos import counting


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(check, "_BATCH", 3)
    monkeypatch.setattr(check, "_ROUNDS", 2)


def test_the_command_on_its_generated_picture_where_the_package_is_not_installed():
    program = """
import importlib.metadata as metadata, runpy
find = metadata.distribution
metadata.distribution = lambda name: find("absent" if name == "dalivision" else name)
runpy.run_module("dalivision", run_name="__main__")
"""
    output = subprocess.run(
        [sys.executable, "-c", program, "check"], capture_output=True, text=True, check=True
    )
    assert output.stdout.count("  ok\n") >= 7
    assert "Parity holds." in output.stdout


def test_files_and_folders(tmp_path, capsys, quick):
    (tmp_path / "deep" / "er").mkdir(parents=True)
    as_pil(photo()).save(tmp_path / "deep" / "er" / "a.JPG")
    as_pil(photo(9, 14)).convert("P").save(tmp_path / "deep" / "b.png")
    as_pil(photo()[:1]).save(tmp_path / "c.webp")
    (tmp_path / "deep" / "notes.txt").write_text("no picture")
    assert main(["check", str(tmp_path / "deep"), str(tmp_path / "c.webp")]) == 0
    assert "3 picture(s)" in capsys.readouterr().out


def test_a_wrong_picture_fails_the_check(monkeypatch, capsys, quick):
    from dalivision._rules.torchvision import crops

    monkeypatch.setattr(crops, "_HORIZONTAL", crops._VERTICAL)
    monkeypatch.setattr("dalivision._plan.plans._plans", {})  # which would outlive the fault
    assert main(["check"]) == 1
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["missing.jpg", "empty", "broken.jpg"])
def test_bad_paths_are_named(name, tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    (tmp_path / "broken.jpg").write_text("no picture")
    with pytest.raises(SystemExit) as stop:
        main(["check", str(tmp_path / name)])
    assert stop.value.code == 2
    assert name in capsys.readouterr().err


def test_a_name_cannot_write_to_the_terminal(tmp_path, capsys):
    (tmp_path / "a\x1b[2J\nParity holds.jpg").write_text("no picture")
    with pytest.raises(SystemExit):
        main(["check", str(tmp_path)])
    (line,) = capsys.readouterr().err.splitlines()
    assert r"a\x1b[2J\nParity holds.jpg" in line


def test_a_video(tmp_path, capsys, quick):
    (tmp_path / "a.MP4").write_bytes(counting())
    assert main(["check", str(tmp_path)]) == 0
    assert re.search(r"1 video\(s\).*^clip .* ok$", capsys.readouterr().out, re.DOTALL | re.MULTILINE)
