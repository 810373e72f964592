"""`python -m bench.gpu`, tried out on the CPU."""

import contextlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from bench.isolation import Runner

pytestmark = pytest.mark.full


def test_the_command_prints_each_table():
    tiny = ["--device=cpu", "--batch=2", "--cores=1", "--seconds=0"]
    command = [sys.executable, "-m", "bench.gpu", "epoch", "training", "scaling", "cifar", "jpeg", *tiny]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    rows = re.findall(r"^\| (.+?) \| (?:(?:GPU|host|files.*?) \| )?(?:\d|failed)", run.stdout, re.MULTILINE)
    assert len(rows) == 8 + 5 + 1 + 4, run.stdout + run.stderr
    failures = re.findall(r"^- Failed: (.*)", run.stdout, re.MULTILINE)
    assert run.returncode == bool(failures)
    excused = ["No module named 'kornia'"]  # it is in the extra "bench"
    assert not [failure for failure in failures if not any(text in failure for text in excused)]


def test_an_error_a_crash_or_a_hang_costs_only_its_own_row():
    with contextlib.closing(Runner(600, 120)) as runner:
        first = runner.call("first", os.getpid)
        assert runner.call("error", int, "x") is None
        assert runner.call("same process", os.getpid) == first
        assert runner.call("crash", os._exit, 1) is None
        assert runner.call("next process", os.getpid) not in (first, None)
        runner._seconds_per_call = 0.1
        assert runner.call("hang", time.sleep, 600) is None
    assert [failure.split(":")[0] for failure in runner.failures] == ["error", "crash", "hang"]


def test_nothing_starts_after_the_deadline():
    runner = Runner(0, 1)
    assert runner.call("late", os.getpid) is None
    assert runner.failures == ["late: no time was left"]
