"""The first call, the store of kernels, and `dalivision compile`."""

import contextlib
import io
import logging
import os
import re
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from torchvision.transforms import v2

import dalivision
from dalivision._cli import compile
from dalivision._cli.main import main
from dalivision._jit import compiler, processor, store
from tests.support.inputs import photos
from tests.support.oracle import ONE_LEVEL, assert_parity
from tests.support.scenarios import run, run_forked

NOTICE, INVERT = "dalivision is compiling kernels", dalivision.Compose([v2.RandomInvert(1)])


def first_use(cache, workers=0):
    """What is said on stderr, with a line for each kernel that is compiled."""
    os.environ["DALIVISION_CACHE_DIR"], images = str(cache), list(photos(4))
    read, write = os.pipe()
    os.dup2(write, 2)
    logging.lastResort.setLevel(logging.INFO)
    logging.getLogger("dalivision").setLevel(logging.INFO)
    loader = torch.utils.data.DataLoader(
        images,
        None,
        collate_fn=INVERT,
        num_workers=workers,
        multiprocessing_context="fork" if workers else None,
    )
    assert torch.equal(torch.stack(list(loader)), 255 - photos(4))
    os.write(write, b".")
    return os.read(read, 65536).decode()


def entries(cache):
    return sorted(cache.glob("*/[!.]*"))


def test_workers_compile_each_kernel_once_and_damage_is_mended(tmp_path):
    assert run_forked(first_use, tmp_path, 2).count("compiling the kernel") == len(entries(tmp_path)) == 4
    assert run_forked(first_use, tmp_path) == "."
    first, second, third, _ = entries(tmp_path)
    first.write_bytes(first.read_bytes()[:1000])
    second.write_bytes(third.read_bytes())  # sound, but another kernel's
    third.write_bytes(third.read_bytes()[:-2000] + bytes(2000))
    said = run_forked(first_use, tmp_path)
    assert (said.count("compiling the kernel"), said.count(NOTICE)) == (3, 1)
    assert run_forked(first_use, tmp_path) == "."


def test_where_nothing_can_be_written_it_warns_once():
    """Not even root can write under /proc. The install itself is never written to."""
    assert run_forked(first_use, "/proc/nowhere").count("cannot keep its kernels in '/proc/nowhere'") == 1
    package = Path(dalivision.__file__).parent
    assert {path.suffix for path in package.rglob("*") if path.is_file()} <= {
        ".py",
        ".pyc",
        ".typed",
        ".cuh",
        ".json",
    }


@pytest.mark.parametrize("part", ["entry", "folder"])
def test_what_another_user_could_have_written_is_not_loaded(part, tmp_path, monkeypatch):
    monkeypatch.setenv("DALIVISION_CACHE_DIR", str(tmp_path))
    umask = os.umask(0o002)
    store.write("kernel", b"code")
    os.umask(umask)
    path = entries(tmp_path)[0] if part == "entry" else entries(tmp_path)[0].parent
    for mode, expected in ((0o775, None), (0o757, None), (0o755, b"code")):
        path.chmod(mode)
        assert store.read("kernel") == expected
    if os.geteuid() == 0:
        monkeypatch.setattr(os, "geteuid", lambda: 1234)
        assert store.read("kernel") == b"code"  # root's is for all
        os.chown(path, 4321, 0)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert store.read("kernel") is None


def test_a_group_writable_store_gets_a_cure_that_works(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("DALIVISION_CACHE_DIR", str(tmp_path))
    store.write("kernel", b"code")
    subprocess.run(["chmod", "-R", "g+rwXs", tmp_path], check=True)  # as fsGroup does
    store.write("other", b"code")
    assert store.read("kernel") is None
    assert "outside all volumes" in caplog.text
    subprocess.run([*re.search("`(chmod.*?)`", caplog.text)[1].split(), tmp_path], check=True)
    assert store.read("kernel") == b"code"


def test_an_edit_to_any_compiled_source_is_not_taken_from_the_store(tmp_path, monkeypatch):
    fingerprint, description = store._fingerprint.__wrapped__, processor.description()
    seen, package = [fingerprint(description)], Path(dalivision.__file__).parent
    copy = shutil.copytree(package, tmp_path / "dalivision", ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(store, "__file__", str(copy / "_jit" / "store.py"))
    assert fingerprint(description) == seen[0]
    marks = re.compile(r"^@(\w*helper|compiled|kernel|intrinsic|sampler)\b|= Kernel\(", re.MULTILINE)
    for path in filter(lambda path: marks.search(path.read_text()), copy.rglob("*.py")):
        path.write_text(path.read_text() + "# edited\n")
        seen.append(fingerprint(description))
    assert len(set(seen)) == len(seen) > 25


def interrupt_each_compilation(cache):
    os.environ["DALIVISION_CACHE_DIR"], compile_it, count = str(cache), compiler.as_callback, 0

    def interrupted(*arguments):
        threading.Timer(0.01, os.kill, [os.getpid(), signal.SIGINT]).start()
        return compile_it(*arguments)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with mock.patch.object(compiler, "as_callback", interrupted):
        while True:
            try:
                return count, torch.equal(INVERT(photos(1)), 255 - photos(1))
            except KeyboardInterrupt:
                count += 1


def test_ctrl_c_while_compiling_loses_nothing(tmp_path):
    assert run_forked(interrupt_each_compilation, tmp_path) == (4, True)


def alarms_while_loading(delay):
    def ring(*arguments):
        raise TimeoutError

    compose, count = dalivision.Compose([v2.ColorJitter(0.4, 0.4), v2.RandomRotation(9), v2.Resize(9)]), 0
    signal.signal(signal.SIGALRM, ring)
    load = compiler._load
    with mock.patch.object(
        compiler, "_load", lambda name: (signal.setitimer(0, delay), load(name), time.sleep(delay))[1]
    ):
        for _ in range(8):
            try:
                compose(photos(1))
            except TimeoutError:
                count += 1
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    assert_parity(compose.transforms, photos(1), bound=ONE_LEVEL)
    return count


@pytest.mark.parametrize("delay", [0.0005, 0.002, 0.005])
def test_any_signal_handler_may_raise_while_kernels_are_loaded(delay):
    assert run_forked(alarms_while_loading, delay) == 8


def compile_what_inverting_needs():
    names = ("solarize-uint8", "gather-uint8", "interpreter", "lowerer")
    few = [
        (kernel, variant)
        for kernel, variant in compile.every_kernel()
        if compiler.name_of(kernel, *variant) in names
    ]
    with mock.patch.object(compile, "every_kernel", lambda: few):
        assert main(["compile"]) == 0


def test_what_is_compiled_for_a_level_serves_this_processor(tmp_path):
    level = processor.levels()[-1]
    said = run(
        compile_what_inverting_needs,
        DALIVISION_CACHE_DIR=tmp_path,
        NUMBA_CPU_NAME=level,
        NUMBA_CPU_FEATURES="",
    )
    assert "[4/4]" in said
    assert f"4 kernels for {level} are in" in said
    assert run_forked(first_use, tmp_path) == "."


def test_the_command_refuses_an_unknown_level_and_an_unwritable_folder(monkeypatch):
    monkeypatch.setenv("DALIVISION_CACHE_DIR", "/proc/nowhere")
    triple, lowest = processor.description()[0], processor.every_level()[0]
    monkeypatch.setattr(processor, "description", lambda: (triple, lowest, ""))
    with contextlib.redirect_stderr(io.StringIO()) as said:
        assert [main(["compile", "--level", level]) for level in ("v9", lowest)] == [2, 1]
    assert "cannot keep its kernels in '/proc/nowhere'" in said.getvalue()
