"""Compiles the interpreter for a kind of GPU, unless the store has it, and loads it on a device.

NVIDIA's bindings are imported only here and only when they are needed, which is never on a CPU.
"""

import functools
import hashlib
from typing import Any, NamedTuple

import torch

from ..._base.threads import on_a_new_thread
from ..._jit import compiler, store
from . import source

_OPTIONS = ["--std=c++17", "--fmad=false", "--device-as-default-execution-space"]


class Interpreter(NamedTuple):
    """Its CUfunction on one device, and how many of its blocks that device runs at once."""

    function: int
    blocks: int


def architectures() -> list[str]:
    """All that NVRTC can compile for."""
    return [f"sm_{number}" for number in _call(_nvrtc().nvrtcGetSupportedArchs)]


def entry_name(architecture: str) -> str:
    """A driver may refuse code from a later major release of CUDA, which the bindings share with NVRTC."""
    digest = hashlib.sha256(repr((source.text(), _OPTIONS, _release())).encode()).hexdigest()[:16]
    return f"interpreter-{architecture}-{digest}"


def _release() -> str:
    from cuda import bindings

    return bindings.__version__.partition(".")[0]


def cubin(architecture: str) -> bytes:
    name = entry_name(architecture)
    with store.locked(name):
        if (code := store.read(name)) is None:
            compiler.announce(name)
            code, _ = build(architecture)
            store.write(name, code)
    return code


def build(architecture: str, *more_options: str) -> tuple[bytes, str]:
    """The machine code, and all that NVRTC said. It needs no GPU."""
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
    from cuda.bindings import nvrtc

    try:
        nvrtc.nvrtcVersion()
    except RuntimeError:  # the bindings load only the NVRTC of their own major release
        release, torchs = _release(), (torch.version.cuda or "").partition(".")[0]
        cure = (
            f"cuda-bindings=={torchs}.*"
            if torchs not in ("", release)
            else f"cuda-bindings[all]=={release}.*"
        )
        raise RuntimeError(f"NVRTC {release} is missing, which `pip install '{cure}'` would mend") from None
    return nvrtc


@functools.cache
def interpreter_on(device: torch.device) -> Interpreter:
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
    """The bindings return a status, and then the result if there is one."""
    status, *results = function(*arguments)
    if status:
        kind = torch.OutOfMemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else RuntimeError
        raise kind(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


def _fetched(get_size: Any, get: Any, program: object) -> bytes:
    buffer = bytearray(_call(get_size, program))
    _call(get, program, buffer)
    return bytes(buffer)
