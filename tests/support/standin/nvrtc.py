"""A chosen release of NVRTC, and an empty store of cubins. It "compiles" to the g++ build of the kernels."""

import contextlib
import types
from unittest import mock

from dalivision._backends.cuda import compiling
from tests.support import cuda_on_cpu
from tests.support.standin.torch_cuda import REAL_CUBIN

_ARCHITECTURES = {
    (12, 4): [70, 75, 80, 86, 87, 89, 90],
    (12, 8): [70, 75, 80, 86, 87, 89, 90, 100, 101, 120],
    (13, 0): [75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121],
}


@contextlib.contextmanager
def installed(version, entries):
    """Yields the list of architectures that get compiled. The dict `entries` is the store."""
    compiled, known = [], _ARCHITECTURES[version]

    def build(architecture):
        if int(architecture.removeprefix("sm_")) not in known:
            raise RuntimeError(
                f"NVRTC cannot compile for {architecture}: invalid value for --gpu-architecture"
            )
        compiled.append(architecture)
        return cuda_on_cpu.built(), ""

    nvrtc = types.SimpleNamespace(
        nvrtcVersion=lambda: (0, *version), nvrtcGetSupportedArchs=lambda: (0, known)
    )
    store = types.SimpleNamespace(read=entries.get, write=entries.__setitem__, locked=contextlib.nullcontext)
    with mock.patch.multiple(compiling, cubin=REAL_CUBIN, build=build, store=store, _nvrtc=lambda: nvrtc):
        yield compiled
