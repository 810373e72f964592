"""The loader inside the real accelerate and Lightning, which build loaders of their own from it."""

import importlib.util
import sys
from pathlib import Path

import pytest

from .scenarios import TWO_RANKS, launch


@pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="the recipes extra is not installed")
@pytest.mark.parametrize("launcher", [[sys.executable], TWO_RANKS], ids=["one rank", "two ranks"])
def test_the_transform_runs_exactly_once(launcher, tmp_path):
    launch([*launcher, Path(__file__).with_name("in_frameworks.py"), tmp_path])
