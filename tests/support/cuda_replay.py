"""Calls the g++ build of the CUDA kernels as a GPU would.

As a program, it replays pickled launches on buffers of just the right size. It imports only NumPy, so that it
starts quickly under the sanitizers.
"""

import ctypes
import pickle
import sys
from pathlib import Path

import numpy as np


def run(library, buffers, calls, scratch_size, blocks):
    with np.errstate(over="ignore"):
        rounded = buffers["programs"].astype(np.float32)
    buffers = buffers | {"rounded_programs": rounded, "scratch": np.full(scratch_size, 0xA5, np.uint8)}
    calls, library.interpret.restype = calls.copy(), ctypes.c_bool
    for name, buffer in buffers.items():
        calls[name] += buffer.ctypes.data
    for index in range(len(calls)):
        call = ctypes.c_void_p(calls[index:].ctypes.data)
        if not library.interpret(blocks, (ctypes.c_void_p * 14)(*[None] * 11, ctypes.addressof(call))):
            raise RuntimeError("the launch failed")


def replay(library, plan, sources):
    jobs, kept = plan["buffers"]["jobs"], []
    for job, source in zip(jobs, sources, strict=True):
        kept += [np.frombuffer(source, np.uint8).copy(), np.empty(job["output_size"], np.uint8)]
        job["address"], job["output"] = (each.ctypes.data for each in kept[-2:])
    run(library, **plan)


if __name__ == "__main__":
    library, launches = ctypes.CDLL(sys.argv[1]), pickle.loads(Path(sys.argv[2]).read_bytes())
    for launch in launches:
        replay(library, *launch)
    print(len(launches), "launches")
