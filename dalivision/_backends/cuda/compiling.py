"""Compiles the interpreter for a kind of GPU, unless the store has it, and loads it on a device.

NVIDIA's bindings are imported only here and only when they are needed, which is never on a CPU.
"""

import functools
import hashlib
import re
from typing import Any, NamedTuple

import torch

from ..._base.threads import on_a_new_thread
from ..._jit import compiler, store
from . import source

_OPTIONS = ["--std=c++17", "--fmad=false", "--device-as-default-execution-space"]
_TEGRA = ("sm_53", "sm_62", "sm_72", "sm_87", "sm_101", "sm_110")


class Interpreter(NamedTuple):
    """The loaded CUDA kernel: its CUfunction on one device, and how many blocks that device runs at once."""

    function: int
    blocks: int


def architectures() -> list[str]:
    """Returns the architectures that the loaded NVRTC can compile for, such as "sm_90"."""
    return [f"sm_{number}" for number in _call(_nvrtc().nvrtcGetSupportedArchs)]


def target_for(architecture: str) -> str | None:
    """Returns the best of NVRTC's architectures whose code runs on this one, or None if there is none.

    A GPU runs code for any earlier minor version of its major one, unless that is a Tegra's.
    """
    known = architectures()
    if architecture in known:
        return architecture
    if not re.fullmatch(r"sm_\d+", architecture):
        return None
    earlier = (f"{architecture[:-1]}{minor}" for minor in reversed(range(int(architecture[-1]))))
    return next((each for each in earlier if each in known and each not in _TEGRA), None)


def entry_name(architecture: str) -> str:
    """Returns the cubin's name in the store. It covers NVRTC's version, which a driver must support."""
    _, *version = _nvrtc().nvrtcVersion()
    digest = hashlib.sha256(repr((source.text(), _OPTIONS, version)).encode()).hexdigest()[:16]
    return f"interpreter-{target_for(architecture)}-{digest}"


def cubin(architecture: str) -> bytes:
    """Returns the interpreter's machine code for this architecture, from the store if it is there."""
    if (target := target_for(architecture)) is None:
        raise RuntimeError(
            f"this NVRTC compiles for {', '.join(architectures())}, and not for {architecture}"
        )
    name = entry_name(target)
    with store.locked(name):
        if (code := store.read(name)) is None:
            compiler.announce(name)
            code, _ = build(target)
            store.write(name, code)
    return code


def build(architecture: str, *more_options: str) -> tuple[bytes, str]:
    """Compiles the interpreter, and returns its machine code and NVRTC's log. It needs no GPU."""
    nvrtc = _nvrtc()
    options = [each.encode() for each in (f"--gpu-architecture={architecture}", *_OPTIONS, *more_options)]
    program = _call(nvrtc.nvrtcCreateProgram, source.text().encode(), b"interpreter.cu", 0, [], [])
    try:
        # NVRTC 12.4 leaves its thread in the C locale, in which `open` would take text for ASCII.
        (status,) = on_a_new_thread(lambda: nvrtc.nvrtcCompileProgram(program, len(options), options))
        said = _fetched(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
        log = said.decode().strip("\0\n ")
        if status:
            raise RuntimeError(f"NVRTC cannot compile for {architecture}: {log}")
        return _fetched(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _nvrtc() -> Any:
    """Returns the bindings' module, and raises if they find no NVRTC. They load that of CUDA 12 or 13."""
    from cuda import bindings
    from cuda.bindings import nvrtc

    try:
        nvrtc.nvrtcVersion()
    except RuntimeError:
        release = (torch.version.cuda or bindings.__version__).partition(".")[0]
        cure = f"pip install 'cuda-bindings[all]=={release}.*'"
        raise RuntimeError(f"NVRTC {release} is missing, which `{cure}` would mend") from None
    return nvrtc


@functools.cache
def interpreter_on(device: torch.device) -> Interpreter:
    """Returns the interpreter as loaded on this GPU, compiling it first if need be."""
    from cuda.bindings import driver

    _call(driver.cuInit, 0)
    gpu, attributes = _call(driver.cuDeviceGet, device.index), driver.CUdevice_attribute
    major, minor, multiprocessors = (
        _call(driver.cuDeviceGetAttribute, getattr(attributes, f"CU_DEVICE_ATTRIBUTE_{name}"), gpu)
        for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
    )
    code = cubin(f"sm_{major}{minor}")
    _call(driver.cuCtxPushCurrent, _call(driver.cuDevicePrimaryCtxRetain, gpu))  # torch's and DALI's too
    try:
        function = _call(driver.cuModuleGetFunction, _call(driver.cuModuleLoadData, code), b"interpret")
        resident = _call(
            driver.cuOccupancyMaxActiveBlocksPerMultiprocessor, function, source.BLOCK_THREADS, 0
        )
    finally:
        driver.cuCtxPopCurrent()
    return Interpreter(int(function), multiprocessors * max(resident, 1))


def _call(function: Any, *arguments: object) -> Any:
    """Calls a function of the bindings and returns its result. A failed status is raised."""
    status, *results = function(*arguments)
    if status:
        kind = torch.OutOfMemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else RuntimeError
        raise kind(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


def _fetched(get_size: Any, get: Any, program: object) -> bytes:
    buffer = bytearray(_call(get_size, program))
    _call(get, program, buffer)
    return bytes(buffer)
