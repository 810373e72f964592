"""The loader inside the real accelerate and Lightning, which build loaders of their own from it."""

import importlib.util
import sys

import pytest

from tests.support import SUPPORT
from tests.support.scenarios import launch


@pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="the recipes extra is not installed")
def test_accelerate_and_lightning_on_one_rank_and_on_two(tmp_path):
    launch([sys.executable, SUPPORT / "in_frameworks.py", tmp_path])
