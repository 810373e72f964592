"""torch's CUDA tensors and streams, on the stand-in. A "CUDA tensor" is a CPU tensor with a marked storage.

Its operations are computed at once, and recorded as work of the current stream.
"""

import contextlib
import ctypes
import dataclasses
import threading
import types
import weakref
from io import BytesIO

import numpy as np
import torch
from PIL.Image import open as open_image
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from dalivision._backends.cuda import backend, compiling, operator
from dalivision._backends.cuda.source import CALL
from dalivision._backends.dali import decoder, pool
from dalivision._backends.program.compiled.lowering import JOB
from dalivision._base import cuda
from dalivision._lazy.tensors import LazyTensor
from tests.support import cuda_on_cpu
from tests.support.standin import cuda_standin
from tests.support.standin.cuda_standin import DaliResult, DaliRun, TorchWork, Upload, control, log

DEVICES = 2
REAL_CUBIN = compiling.cubin
_thread = threading.local()
_alive = None  # during a recording, its storages: so that an address names only one of them
_storages = weakref.WeakSet()  # all that are on a GPU
_captured = set()  # the streams that are being captured
_generators = [torch.Generator() for _ in range(DEVICES)]


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return control().control_current_device() if index is None else index


@dataclasses.dataclass(frozen=True)
class _Stream:
    device: torch.device
    cuda_stream: int

    @property
    def handle(self):
        return self.cuda_stream or control().control_default_stream(self.device.index)

    def wait_stream(self, other):
        control().control_wait_stream(self.handle, other.handle)

    def synchronize(self):
        control().standin_cudaStreamSynchronize(self.handle)


def new_stream(device=None):
    index = _index(device)
    return _Stream(torch.device("cuda", index), control().control_new_stream(index, True))


def current_stream(device=None):
    index = _index(device)
    return vars(_thread).get(index) or _Stream(torch.device("cuda", index), 0)


def _set_stream(stream):
    control().standin_cudaSetDevice(stream.device.index)  # as torch does, which makes a context there
    vars(_thread)[stream.device.index] = stream


@contextlib.contextmanager
def on_stream(stream):
    before, there = current_stream(), current_stream(stream.device)
    _set_stream(stream)
    try:
        yield
    finally:
        _set_stream(there)
        _set_stream(before)


@contextlib.contextmanager
def on_device(device):
    before = _index(None)
    control().standin_cudaSetDevice(_index(device))
    try:
        yield
    finally:
        if before != _index(None):
            control().control_select_device(before)


def _synchronize(device):
    with on_device(device):
        control().standin_cudaDeviceSynchronize()


class CUDAGraph:
    """Models a capture of the current stream in the default mode, which any thread can invalidate."""

    def capture_begin(self):
        _captured.add(current_stream())
        control().control_begin_capture()

    def capture_end(self):
        _captured.clear()
        if not control().control_end_capture():
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")


@contextlib.contextmanager
def capture():
    """Stands in for `torch.cuda.graph`."""
    graph = CUDAGraph()
    with on_stream(new_stream()):
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()


@dataclasses.dataclass
class Block:
    """A storage on a GPU. torch would reuse it as soon as it is freed and its `guards` are done."""

    address: int
    size: int
    device: torch.device
    guards: set
    users: set


def _block(tensor):
    return getattr(tensor.untyped_storage(), "block", None) if tensor.layout is torch.strided else None


def _place(tensor, device):
    storage = tensor.untyped_storage()
    storage.block = Block(storage.data_ptr(), storage.nbytes(), device, {current_stream(device)}, set())
    # Some of DALI's copies leave their direction to CUDA, which must know that this is device memory.
    if not control().control_borrow(storage.data_ptr(), storage.nbytes()):
        raise torch.OutOfMemoryError("CUDA out of memory")
    _storages.add(storage)
    weakref.finalize(storage, control().control_return_borrowed, storage.data_ptr())
    return tensor


def _use(tensors, stream):
    for tensor in tensors:
        _block(tensor).users.add(stream)
        if _alive is not None:
            _alive.append(tensor.untyped_storage())
    return sorted({_block(tensor).address for tensor in tensors})


def _work(label, device, reads, writes, kind=TorchWork, **fields):
    stream = current_stream(device)
    log(stream.handle, kind, label=label, reads=_use(reads, stream), writes=_use(writes, stream), **fields)


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _is_cuda(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == "cuda"


def _to(tensor, *args, **kwargs):
    copy = kwargs.pop("copy", False)
    if args and isinstance(args[0], torch.Tensor):
        args = (_describe(args[0], "device"), args[0].dtype)
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    source = _describe(tensor, "device")
    target = torch.device("cuda", _index(device)) if _is_cuda(device) else device or source
    if target == source:
        return _call(torch.Tensor.to, (tensor, dtype or tensor.dtype), {"copy": copy})
    result = tensor.to(dtype or tensor.dtype, copy=True)
    if source.type == "cuda":
        _work("download", source, [tensor], [])
        current_stream(source).synchronize()
    if target.type == "cuda":
        _upload(tensor, _place(result, target), non_blocking)
    return result


def _copy(target, source, non_blocking=False):
    if not _block(target) or _block(source):
        return _call(torch.Tensor.copy_, (target, source), {})
    _upload(source, target.copy_(source), non_blocking)
    return target


def _upload(source, target, non_blocking):
    device, is_pinned = _block(target).device, hasattr(source.untyped_storage(), "is_marked_pinned")
    _work("upload", device, [], [target], Upload, is_pinned=is_pinned, nbytes=target.nbytes)
    if not (is_pinned and non_blocking):
        current_stream(device).synchronize()


def _describe(tensor, name):
    block = _block(tensor)
    if block is None:
        return getattr(tensor, name)
    return {"device": block.device, "is_cuda": True, "is_cpu": False}[name]


def _array_interface(tensor):
    if _block(tensor) is None:
        raise AttributeError("__cuda_array_interface__")
    interface = tensor.detach().as_subclass(torch.Tensor).numpy().__array_interface__
    return {"version": 2, **{key: interface[key] for key in ("typestr", "shape", "strides", "data")}}


def _pinned(tensor):
    control().standin_cudaSetDevice(_index(None))  # pinned memory needs a context
    control().control_invalidate_capture()  # torch's allocator queries events, and may call cudaHostAlloc
    tensor.untyped_storage().is_marked_pinned = True
    return tensor


def _pin_memory(tensor):
    return tensor if hasattr(tensor.untyped_storage(), "is_marked_pinned") else _pinned(tensor.clone())


_SPECIAL = {
    torch.Tensor.pin_memory: _pin_memory,
    torch.Tensor.to: _to,
    torch.Tensor.copy_: _copy,
    torch.Tensor.cpu: lambda tensor: _to(tensor, "cpu"),
    torch.Tensor.cuda: lambda tensor, device=None: _to(tensor, torch.device("cuda", _index(device))),
    torch.Tensor.get_device: lambda tensor: _block(tensor).device.index if _block(tensor) else -1,
    torch.Tensor.device.__get__: lambda tensor: _describe(tensor, "device"),
    torch.Tensor.is_cuda.__get__: lambda tensor: _describe(tensor, "is_cuda"),
    torch.Tensor.is_cpu.__get__: lambda tensor: _describe(tensor, "is_cpu"),
    torch.Tensor.__cuda_array_interface__.__get__: _array_interface,
}
_READ_BY_THE_HOST = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "nonzero"}
_TAKE_HOST_TENSORS = {"__getitem__", "__setitem__", "copy_"}
_ONLY_DESCRIBE = {"__get__", "data_ptr", "stride", "size", "is_contiguous", "numel", "is_neg"}


def _call(function, args, kwargs):
    name, inputs = function.__name__, _tensors(args, kwargs)
    reads = [tensor for tensor in inputs if _block(tensor)]
    if kwargs.pop("pin_memory", False):
        return _pinned(function(*args, **kwargs))
    if _is_cuda(kwargs.get("device")):
        if name in ("tensor", "as_tensor"):
            return _to(function(*args, **{**kwargs, "device": None}), kwargs["device"])
        device, kwargs["device"] = torch.device("cuda", _index(kwargs["device"])), "cpu"
    elif reads:
        device = _block(reads[0]).device
    else:
        return function(*args, **kwargs)
    if name in ("numpy", "__array__") and not kwargs.get("force"):
        raise TypeError("can't convert a CUDA tensor to numpy")
    is_mixed = any(tensor.ndim and _describe(tensor, "device") != device for tensor in inputs)
    if is_mixed and name not in _TAKE_HOST_TENSORS:
        raise RuntimeError(f"{name} expected all tensors to be on the same device")
    result = function(*args, **kwargs)
    writes = [_place(tensor, device) for tensor in _tensors(result) if not _block(tensor)]
    if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
        writes += [tensor for tensor in inputs[:1] if _block(tensor)]
    if name == "empty":
        _use(writes, current_stream(device))
    elif writes or name in _READ_BY_THE_HOST:
        _work(name, device, reads, writes)
    if is_mixed or name in _READ_BY_THE_HOST:
        current_stream(device).synchronize()
    return result


class _CudaTensors(TorchFunctionMode):
    def __torch_function__(self, function, kinds, args=(), kwargs=None):
        if lazy := next((kind for kind in kinds if issubclass(kind, LazyTensor)), None):
            with self:  # it has no memory to look at, but what it calls may have
                return lazy.__torch_function__(function, kinds, args, kwargs)
        if function is torch.as_tensor and isinstance(args[0], LazyTensor):  # torch would initialize CUDA
            options = {name: value for name, value in (kwargs or {}).items() if value is not None}
            with self:
                return args[0].to(*args[1:], **options) if args[1:] or options else args[0]
        if special := _SPECIAL.get(function):
            return special(*args, **kwargs or {})
        if function.__name__ in _ONLY_DESCRIBE:
            return function(*args, **kwargs or {})
        return _call(function, args, dict(kwargs or {}))


@contextlib.contextmanager
def record():
    """`cuda_standin.record`, with the blocks of device memory that were used as its `blocks`."""
    global _alive
    _alive = []
    try:
        with cuda_standin.record() as recording:
            yield recording
        recording.blocks = {storage.block.address: storage.block for storage in _alive}
    finally:
        _alive = None


def _touched_by(calls):
    """The blocks that these launches read, and those that they write, as tensors.

    Here a kernel could read the host's memory too, or another GPU's. On a real one that would be fatal.
    """
    device, rows = _block(calls).device, calls.numpy().view(CALL)[:, 0]
    first = rows[0]
    size = (rows["jobs"] + rows["job_count"] * JOB.itemsize).max() - first["jobs"]
    jobs = np.frombuffer(ctypes.string_at(int(first["jobs"]), int(size)), JOB)
    storages = sorted((x for x in list(_storages) if x.block.device == device), key=lambda x: x.block.address)
    starts, sizes = np.array([(x.block.address, x.block.size) for x in storages]).T

    def blocks_of(firsts, lasts):
        found = np.searchsorted(starts, firsts, "right") - 1
        assert ((found >= 0) & (lasts < starts[found] + sizes[found])).all(), (
            f"a launch reads outside {device}"
        )
        return [torch.empty(0, dtype=torch.uint8).set_(storages[index]) for index in set(found.tolist())]

    counts, strides = ("channels", "height", "width"), ("channel_stride", "row_stride", "pixel_stride")
    extents = sum((jobs[count] - 1) * jobs[stride] for count, stride in zip(counts, strides, strict=True))
    own = np.array([first[name] for name in CALL.names[:6] if first[name]])
    written = blocks_of(jobs["output"], jobs["output"] + jobs["output_size"] - 1)
    return blocks_of(jobs["address"], jobs["address"] + extents) + blocks_of(own, own) + written, written


def _note_runs(checks_addresses):
    run_on_stream, copied_to_torch, launch = pool._run_on_stream, pool.copied_to_torch, operator.run

    def noted(pipeline, inputs, stream):
        if _alive is not None:
            with torch._C.DisableTorchFunction():
                fed = [x for x in _tensors(inputs, vars(_thread).pop("touched", [])) if _block(x)]
                log(None, DaliRun, reads=_use(fed, stream))
        return run_on_stream(pipeline, inputs, stream)

    def note_result(tensors, device):
        with torch._C.DisableTorchFunction():
            log(current_stream(device).handle, DaliResult, writes=[_block(x).address for x in tensors])

    def copy_noted(output, dtype, device):
        note_result([flat := copied_to_torch(output, dtype, device)], device)
        return flat

    def launch_noted(calls, keep_alive):
        with torch._C.DisableTorchFunction():
            _thread.touched, written = _touched_by(calls)
        try:
            launch(calls, keep_alive)
        finally:
            _thread.touched = []
        note_result(written, calls.device)

    pool._run_on_stream, pool.copied_to_torch = noted, copy_noted
    if checks_addresses:
        operator.run = launch_noted


def _decode_with_pil():
    """The stand-in's nvJPEG writes nothing, so PIL's pixels are put in the place of its own."""
    decode_on_gpu = decoder.decode_on_gpu

    def decoded(files, device, threads):
        pixels = decode_on_gpu(files, device, threads)
        with torch._C.DisableTorchFunction():
            pixels.numpy()[:] = np.concatenate(
                [np.ravel(open_image(BytesIO(x.data)).convert("RGB")) for x in files]
            )
        return pixels

    decoder.decode_on_gpu = decoded


def execute(library):
    """Launches run this build of the kernels from now on. With None they are only counted."""
    control().control_set_interpreter(library and library.interpret)


@contextlib.contextmanager
def _on_device_with_tensors(device):
    with contextlib.ExitStack() as stack:
        if not torch._C._len_torch_function_stack():
            stack.enter_context(_CudaTensors())
        yield stack.enter_context(on_device(device))


def _unwatched(function):
    def call(*arguments):
        with torch._C.DisableTorchFunction():
            return function(*arguments)

    return call


def install(only_where_cuda_is_current=False):
    """Gives this process, and each thread that it starts from now on, two GPUs.

    Watching for CUDA tensors slows each of torch's calls. For timing, that can be kept to where the
    package has selected a GPU, which is enough for input from the host. Lowering, which only reads the
    addresses and strides of each sample, is then left unwatched too.
    """
    cuda_standin.install()
    cuda.cuda = types.SimpleNamespace(
        Stream=new_stream,
        current_stream=current_stream,
        stream=on_stream,
        device=_on_device_with_tensors if only_where_cuda_is_current else on_device,
        device_count=lambda: DEVICES,
        current_device=lambda: _index(None),
        synchronize=_synchronize,
        CUDAGraph=CUDAGraph,
        is_current_stream_capturing=lambda: current_stream() in _captured,
        default_generators=_generators,
        **dict.fromkeys(["is_available", "is_initialized"], lambda: True),
        **dict.fromkeys(["init", "empty_cache", "_is_in_bad_fork"], lambda: False),
    )
    torch.Tensor.record_stream = lambda tensor, stream: _block(tensor).guards.add(stream)
    _note_runs(checks_addresses=not only_where_cuda_is_current)
    compiling.cubin = lambda architecture: cuda_on_cpu.built()  # `nvrtc.installed` brings the real one back
    execute(cuda_on_cpu.library())
    _decode_with_pil()
    if only_where_cuda_is_current:
        backend.lower = _unwatched(backend.lower)
    else:
        run_thread = threading.Thread.run
        threading.Thread.run = lambda thread: _CudaTensors().__enter__() and run_thread(thread)
        _CudaTensors().__enter__()
    # The package takes a mode for a sign that torch's defaults were changed. This one changes none.
    torch._C._is_torch_function_mode_enabled = lambda: False
