"""Machine code on disk, in a folder for each processor, toolchain and state of the kernels' sources.

Numba's own cache will not do: it misses edits to a function's callees, loads a damaged file, and
raises where no folder is writable.
"""

import contextlib
import fcntl
import functools
import hashlib
import logging
import os
import stat
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

import numba

from . import processor

# Every file that compiled code takes a function or a number from.
COMPILED_SOURCES = (
    "_jit/*.py",
    "**/compiled/**/*.py",
    "_ir/steps/*.py",
    "_ir/tape.py",
    "_io/cache.py",
    "_backends/program/programs.py",
    "_random/samplers.py",
)
_DIGEST_SIZE = hashlib.sha256().digest_size
_PLAINLY = os.O_NOFOLLOW | os.O_NONBLOCK  # neither through a link, nor waiting on a pipe


class _UntrustedFolder(PermissionError):
    pass


def root() -> Path:
    if chosen := os.environ.get("DALIVISION_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "dalivision")


def read(name: str) -> bytes | None:
    """The entry for this exact processor, or else one that `dalivision compile` made for its level."""
    own = processor.description()
    for description in (own, *((own[0], level, "") for level in processor.levels())):
        path = root() / _fingerprint(description) / name
        with contextlib.suppress(OSError), open(os.open(path, os.O_RDONLY | _PLAINLY), "rb") as file:
            if _is_trusted(os.fstat(file.fileno())) and _is_trusted(path.parent.stat()):
                digest, payload = file.read(_DIGEST_SIZE), file.read()
                if digest == _digest(path, payload):
                    return payload
    return None


def write(name: str, payload: bytes) -> None:
    try:
        path, draft = (folder := writable_folder()) / name, folder / f".{name}.draft"
        draft.unlink(missing_ok=True)
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
            file.write(_digest(path, payload) + payload)
        draft.replace(path)
    except OSError as error:
        _report(problem_with(error))


def problem_with(error: OSError) -> str:
    """Why the kernels cannot be kept, and what to do about it."""
    cure = "Set DALIVISION_CACHE_DIR to a folder of your own."
    if isinstance(error, _UntrustedFolder):
        cure = (
            "If you trust what it holds, have its owner run `chmod -R go-w` on it. Kubernetes' fsGroup "
            "undoes that whenever it mounts a volume, so there set DALIVISION_CACHE_DIR to a folder outside "
            "all volumes, which `dalivision compile` can fill when the image is built."
        )
    return f"cannot keep its kernels in {str(root())!r}: {error.strerror or error}. {cure}"


def writable_folder() -> Path:
    """The folder for this processor, or an OSError that says why it cannot be written."""
    folder = root() / _fingerprint(processor.description())
    folder.mkdir(0o755, parents=True, exist_ok=True)
    if not _is_trusted(folder.stat()):
        raise _UntrustedFolder("another user could write to it")
    if not os.access(folder, os.W_OK):
        raise PermissionError("it is read-only")
    return folder


@contextlib.contextmanager
def locked(name: str) -> Iterator[None]:
    """Waits for any other process that is making this entry. Where that cannot be done, both make it."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            lock = os.open(writable_folder() / ".lock", os.O_WRONLY | os.O_CREAT | _PLAINLY, 0o600)
            stack.callback(os.close, lock)
            fcntl.lockf(lock, fcntl.LOCK_EX, 1, zlib.crc32(name.encode()))  # a byte for each name
        yield


def _is_trusted(status: os.stat_result) -> bool:
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@functools.cache
def _report(problem: str) -> None:
    logging.getLogger("dalivision").warning(
        "dalivision %s Until then, each process compiles them again.", problem
    )


def _digest(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(f"{path.parent.name}/{path.name}".encode() + payload).digest()


@functools.cache
def _fingerprint(description: tuple[str, str, str]) -> str:
    """Changes with anything that changes the machine code."""
    package = Path(__file__).parents[1]
    sources = [path.read_bytes() for pattern in COMPILED_SOURCES for path in sorted(package.glob(pattern))]
    toolchain = (sys.version_info[:2], numba.__version__, numba.config.BOUNDSCHECK, int(numba.config.OPT))
    return hashlib.sha256(repr((sources, description, toolchain)).encode()).hexdigest()[:16]
