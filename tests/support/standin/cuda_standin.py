"""Runs DALI's GPU operators without a GPU, and records what they ask of CUDA.

`install` redirects the CUDA and nvJPEG entry points of DALI's libraries, in this process's memory only, to
cuda_standin.cpp. `record` then gives typed events, and `happens_before` their order.

All host threads share one clock, so a wait in any thread orders all later work and can hide a race.
A pipeline's first run has such waits: record a later one.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import os
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from nvidia.dali import backend_impl

from tests.support.cuda_on_cpu import loaded, shared_library

# ---- Events


@dataclass(frozen=True)
class Event:
    timeline: int  # 0 is the host, and each stream has a number of its own
    clock: list[int] = field(repr=False, hash=False)  # steps of each timeline that precede this, or are it


@dataclass(frozen=True)
class _KernelEvent(Event):
    kernel: str  # without namespace or template arguments
    signature: str = field(repr=False)
    grid: tuple[int, int, int]
    block: tuple[int, int, int]


@dataclass(frozen=True)
class Launch(_KernelEvent):
    """A kernel launch within CUDA's limits."""


@dataclass(frozen=True)
class BadLaunch(_KernelEvent):
    """A launch that CUDA would refuse. DALI gets CUDA's error too, if it asks."""

    why: str


@dataclass(frozen=True)
class Copy(Event):
    direction: Literal["H2H", "H2D", "D2H", "D2D"]
    nbytes: int


@dataclass(frozen=True)
class Memset(Event):
    nbytes: int


@dataclass(frozen=True)
class HostWait(Event):
    on: Literal["event", "stream", "device", "free"]
    blocks: bool  # False if the host had already waited for all the work concerned


@dataclass(frozen=True)
class Allocation(Event):
    """Memory taken from CUDA. DALI pools it, so a warm pipeline shows few of these."""

    memory: Literal["device", "pinned"]
    nbytes: int


@dataclass(frozen=True)
class NvjpegDecode(Event):
    function: str
    images: int


@dataclass(frozen=True)
class TorchWork(Event):
    """An operation of torch's. It reads and writes blocks of device memory, each named by its address."""

    label: str
    reads: list[int] = field(repr=False, hash=False)
    writes: list[int] = field(repr=False, hash=False)


@dataclass(frozen=True)
class Upload(TorchWork):
    is_pinned: bool
    nbytes: int


@dataclass(frozen=True)
class DaliRun(Event):
    """The host begins to feed a pipeline from these blocks. The launches that follow are that run's."""

    reads: list[int] = field(repr=False, hash=False)


@dataclass(frozen=True)
class DaliResult(Event):
    """The place on the current stream from which these blocks are taken to hold the run's output."""

    writes: list[int] = field(repr=False, hash=False)


@dataclass(frozen=True)
class Unmodelled(Event):
    """A CUDA call that reported success and did nothing. If it matters, add it to cuda_standin.cpp."""

    function: str


_EVENT_TYPES = {
    kind.__name__: kind
    for kind in (
        Launch, BadLaunch, Copy, Memset, HostWait, Allocation, NvjpegDecode, TorchWork, Upload, DaliRun,
        DaliResult, Unmodelled,
    )
}  # fmt: skip
_EventT = TypeVar("_EventT", bound=Event)


def happens_before(a: Event, b: Event) -> bool:
    """Whether `a` must finish before `b` starts. For a HostWait `b`, whether it must before the wait ends."""
    return a != b and a.timeline < len(b.clock) and a.clock[a.timeline] <= b.clock[a.timeline]


class Recording:
    """The events of all threads, in the order they were issued. Read it after the `with` block."""

    def __init__(self) -> None:
        self._events: list[Event] | None = None

    @property
    def events(self) -> list[Event]:
        if self._events is None:
            raise RuntimeError("A recording can be read only after its `with` block")
        return self._events

    def of(self, kind: type[_EventT]) -> list[_EventT]:
        return [event for event in self.events if isinstance(event, kind)]


@contextlib.contextmanager
def record() -> Iterator[Recording]:
    """Records the block. The devices start idle, and then finish nothing until the host waits for it."""
    library = control()
    if not library.control_start_recording():
        raise RuntimeError("Recordings cannot be nested")
    recording = Recording()
    try:
        yield recording
    finally:
        recording._events = [_parse_event(line) for line in library.control_stop_recording().splitlines()]


def _parse_event(line: bytes) -> Event:
    fields = json.loads(line)
    if "address" in fields:
        fields["kernel"], fields["signature"] = _kernel_names(fields.pop("address"))
        fields["grid"], fields["block"] = tuple(fields["grid"]), tuple(fields["block"])
    return _EVENT_TYPES[fields.pop("type")](**fields)


def log(stream: int | None, kind: type[Event], **fields: Any) -> None:
    """Records a step of the stream with this handle, or of the host."""
    control().control_log(stream, kind.__name__.encode(), json.dumps(fields)[1:-1].encode())


# ---- Installation

_DALI_FOLDER = Path(backend_impl.__file__).resolve().parent

# The libraries that carry CUDA entry points of their own, relative to DALI's folder.
_LIBRARY_PATTERNS = (
    "libdali*.so",
    Path(backend_impl.__file__).name,
    ".libs/libcvcuda*",
    ".libs/libnvcv_types*",
    "../nvimgcodec/libnvimgcodec.so*",
    "../nvimgcodec/extensions/libnvjpeg_ext.so*",
)
_ENTRY_POINT = r"(?:__cuda|cuda|cu|nvjpeg)[A-Z]\w*"
# DALI's own questions "is the driver there?" and "does it have this function?", as C++ mangles them.
_AVAILABILITY_CHECK = r"_Z\d+(?:cuInitChecked|cuIsSymbolAvailable|nvjpegIsSymbolAvailable)\w*"
# These need no driver, so the real ones stay.
_LEFT_ALONE = ("cudaGetError", "cuGetError", "cudaCreateChannelDesc")

_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "control_set_versions": (None, [ctypes.c_int] * 3),
    "control_redirect": (ctypes.c_bool, [ctypes.c_void_p, ctypes.c_void_p]),
    "control_unmodelled": (ctypes.c_void_p, [ctypes.c_char_p]),
    "control_start_recording": (ctypes.c_bool, []),
    "control_stop_recording": (ctypes.c_char_p, []),
    "control_new_stream": (ctypes.c_void_p, [ctypes.c_int, ctypes.c_bool]),
    "control_default_stream": (ctypes.c_void_p, [ctypes.c_int]),
    "control_log": (None, [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p]),
    "control_wait_stream": (None, [ctypes.c_void_p, ctypes.c_void_p]),
    "control_exchange_free_memory": (ctypes.c_size_t, [ctypes.c_size_t]),
    "standin_cudaStreamSynchronize": (ctypes.c_int, [ctypes.c_void_p]),
    "control_set_interpreter": (None, [ctypes.c_void_p]),
    "control_borrow": (ctypes.c_bool, [ctypes.c_void_p, ctypes.c_size_t]),
    "control_end_capture": (ctypes.c_bool, []),
    "control_return_borrowed": (None, [ctypes.c_void_p]),
}

_library: ctypes.CDLL | None = None
_load_addresses: dict[Path, int] = {}


def install() -> None:
    """Replaces CUDA for DALI, in this process, for good. Call it before the first pipeline is built."""
    global _library
    os.environ["DALI_DISABLE_NVML"] = "1"  # NVML comes with the driver

    library = _build()
    # nvImageCodec picks its decoder by nvJPEG's version. Below 13.2 it is the most fussy.
    major = _cuda_major_version()
    library.control_set_versions(major, major, 4 if major == 12 else 0)
    for path in {path.resolve() for pattern in _LIBRARY_PATTERNS for path in _DALI_FOLDER.glob(pattern)}:
        _load_addresses[path] = _load(path)
        _redirect(library, path)
    _library = library


def control() -> ctypes.CDLL:
    if _library is None:
        raise RuntimeError("Call cuda_standin.install() first")
    return _library


def _build() -> ctypes.CDLL:
    # SAME_AS declares aliases without their arguments, on purpose.
    flags = ["-std=c++17", "-O1", "-pthread", "-Wno-attribute-alias", "-Wl,-soname,libcuda.so.1"]
    library = loaded(shared_library(Path(__file__).with_suffix(".cpp").read_text(), *flags))
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def _cuda_major_version() -> int:
    # CUDA 13 dropped the suffix when it changed the struct.
    return 12 if " cudaGetDeviceProperties_v2\n" in _symbol_table(_DALI_FOLDER / "libdali_core.so") else 13


def _load(path: Path) -> int:
    """Loads a library, since DALI would load some only when they are first used, and returns its address."""
    handle = ctypes.CDLL(str(path))._handle
    return ctypes.c_size_t.from_address(handle).value  # glibc's handle is a link_map, which starts with it


@functools.cache
def _symbol_table(path: Path) -> str:
    """Lines of "offset type name". The entry points are not exported, but the wheels are not stripped."""
    return subprocess.check_output(["nm", "--defined-only", "--no-sort", path], text=True)


def _redirect(library: ctypes.CDLL, path: Path) -> None:
    pattern = rf"^(\w+) [tTW] ({_ENTRY_POINT}|{_AVAILABILITY_CHECK})(?:@.*)?$"
    functions = re.findall(pattern, _symbol_table(path), re.MULTILINE)
    if not functions:
        raise RuntimeError(f"No CUDA entry point found in {path}. Has it been stripped?")
    for offset, name in functions:
        target = None if name.startswith(_LEFT_ALONE) else _replacement(library, name)
        if target and not library.control_redirect(_load_addresses[path] + int(offset, 16), target):
            raise RuntimeError(f"Could not redirect {name} in {path}")


@functools.cache
def _replacement(library: ctypes.CDLL, name: str) -> int | None:
    """The address of the function that stands in for `name`, or None to leave it as it is."""
    if hasattr(library, f"standin_{name}"):
        function = getattr(library, f"standin_{name}")
    elif name.startswith("__cuda"):  # the other __cuda functions only register kernels
        return None
    elif re.fullmatch(_AVAILABILITY_CHECK, name):
        function = library.control_return_true
    elif name.startswith("nvjpeg"):
        function = library.control_return_ok
    elif address := library.control_unmodelled(name.encode()):
        return address
    else:
        raise RuntimeError("Too many entry points: enlarge kUnmodelled in cuda_standin.cpp")
    return ctypes.cast(function, ctypes.c_void_p).value


@functools.cache
def _kernel_names(address: int) -> tuple[str, str]:
    """A kernel's short name and its signature. CUDA knows a kernel by a host function of the same name."""
    if not address:
        return "interpret", "interpret"
    start, path = max((start, path) for path, start in _load_addresses.items() if start <= address)
    symbol = re.search(rf"{address - start:016x} \w ([^@\n]+)", _symbol_table(path))
    if symbol is None:
        return hex(address), hex(address)
    signature = subprocess.check_output(["c++filt", "--no-recurse-limit", symbol[1]], text=True).strip()
    short = re.search(r"(\w+)[<(]", signature.replace("(anonymous namespace)", ""))
    return short[1] if short else signature, signature
