"""A batch that one process lowers, and another computes."""

import functools
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from .._base import availability, cuda
from .._base.forks import no_fork
from .._base.options import Settings
from .._base.threads import map_on_threads
from .._io.encoded import FILE_ERRORS, File, Name
from .._io.frames import CPU
from . import packing
from .backend import Group
from .block import Block
from .loading import fault_of, sources_of
from .memory import MemoryPool, new_bytes
from .render import write

if availability.UNAVAILABLE_REASON is None or TYPE_CHECKING:
    from .cuda.trust import problem_on
    from .gpus import on_gpus
    from .recording import Portion, record
    from .replay import files_of, replay

Allocate = Callable[[Any], tuple[torch.Tensor, Iterable[Group]] | None]


class _Manifest(NamedTuple):
    """What a lowered batch's block holds, and what to do with it.

    Attributes:
        value: where the value's pickle lies in the block.
        faults: the files that were found to be bad while lowering. With any, there are no portions.
    """

    value: slice
    layout: packing.Layout
    output_sizes: list[int]
    portions: "list[Portion]"
    faults: list[tuple[Name, Exception]]


class LoweredBatch:
    """A value whose images are not computed yet, in a form that is cheap to pickle and to compute.

    It holds launches, file contents and ordinary tensors in one block. Large tensors that are already in
    shared memory stay outside it, for torch's own reducer.

    Args:
        value: any picklable object. It may hold the groups' outputs, or views of them.
        groups: their outputs are unwritten CPU tensors. Nothing else in those tensors' storages is kept.
        settings: those with which the batch will be computed, since they size its portions.
        allocate: called for each instance of a Tensor subclass in `value`. It returns None, or an unwritten
            tensor to take the instance's place and the groups that write it.
    """

    def __init__(
        self, value: object, groups: Iterable[Group], settings: Settings, allocate: Allocate | None = None
    ) -> None:
        groups = list(groups)

        def substitute(tensor: torch.Tensor) -> torch.Tensor:
            tensor, more = (allocate and allocate(tensor)) or (tensor, ())
            groups.extend(more)
            return tensor

        pickled, tensors = packing.dumps(value, substitute)
        self._block, threads = Block(), 1 if get_worker_info() else settings.threads
        outputs: dict[packing.StorageKey, int] = {}
        portions, faults = [], []
        with no_fork():
            try:
                if groups and settings.builtin:  # DALI's operators have no launches
                    write(groups, settings._replace(device=None, threads=threads))
                elif groups:
                    outputs = _number_storages(groups)
                    portions = record(groups, list(outputs), self._block, settings, threads)
            except FILE_ERRORS:
                if not (faults := _find_faults(sources_of(groups), threads)):
                    raise
                tensors = []
            layout, self._shared, self._others = packing.lay_out(tensors, outputs, self._block)
        manifest = _Manifest(self._block.append(pickled), layout, [x[1] for x in outputs], portions, faults)
        self._manifest_at = self._block.append(pickle.dumps(manifest, pickle.HIGHEST_PROTOCOL))

    def _read_manifest(self) -> _Manifest:
        return pickle.loads(self._block.read()[self._manifest_at])

    def compute(self, settings: Settings, pin_memory: bool | torch.device = False) -> Any:
        """Returns the value with its images computed. It is `assemble(run(settings, pin_memory))`."""
        return self.assemble(self.run(settings, pin_memory))

    def run(
        self, settings: Settings, pin_memory: bool | torch.device = False, pool: MemoryPool | None = None
    ) -> list[torch.Tensor]:
        """Computes the images, and returns new buffers with the contents of all the value's tensors.

        The buffers are on `settings.device`, ready for this thread's current stream. On the CPU they are
        pinned if `pin_memory` is True, or is the GPU whose context pins them, and else come from `pool`.
        Any thread may call it.
        """
        manifest, memory, device = self._manifest, self._block.read(), settings.device or CPU
        if manifest.faults:
            raise self._read_faults()[0][1]
        with no_fork():
            ordinary = [_as_tensor(memory[place]) for place in manifest.layout.places]
            if device == CPU:
                return self._run_on_cpu(ordinary, settings, pin_memory, pool)
            compute = functools.partial(self._run_for_gpu, ordinary, device, settings)
            if availability.UNAVAILABLE_REASON:
                return compute(has_kernels=False)
            has_kernels = bool(manifest.portions) and not problem_on(device)
            return on_gpus(lambda: compute(has_kernels), [device], is_from_host=True)

    def assemble(self, buffers: Sequence[torch.Tensor]) -> Any:
        """Unpickles the value, with its tensors as views of the buffers that `run` returned."""
        manifest = self._manifest
        return packing.loads(self._block.read()[manifest.value], manifest.layout.views, buffers)

    def bad_files(self, threads: int = 1) -> list[tuple[Name, Exception]]:
        """Returns the name and the error of each file that cannot be decoded. This decodes them all."""
        manifest, memory = self._manifest, self._block.read()
        files = [file for each in manifest.portions for file in files_of(each.launches[0], memory)]
        return self._read_faults() or _find_faults(files, threads)

    def _read_faults(self) -> list[tuple[Name, Exception]]:
        """Returns new copies of the errors from lowering, so that no traceback is stored in this batch."""
        faults = self._read_manifest().faults
        for name, error in faults:
            error.filename = name if isinstance(name, str) else None  # type: ignore[attr-defined]
        return faults

    _manifest = functools.cached_property(_read_manifest)

    def _run_on_cpu(
        self,
        ordinary: list[torch.Tensor],
        settings: Settings,
        pin_memory: bool | torch.device,
        pool: MemoryPool | None,
    ) -> list[torch.Tensor]:
        if not pin_memory:
            allocate = pool.new_bytes if pool else new_bytes
            outputs = self._write_outputs(allocate, CPU, settings)
            copies = [allocate(len(each)).copy_(each) for each in ordinary]
            return [*outputs, *copies, *self._shared, *self._others]
        gpu = torch.device("cuda", cuda.current_device()) if pin_memory is True else pin_memory
        outputs = self._write_outputs(lambda size: cuda.pinned_block(size, gpu), CPU, settings)
        pinned = [cuda.pinned_block(len(each), gpu).copy_(each) for each in (*ordinary, *self._shared)]
        return [*outputs, *pinned, *(each.pin_memory() if each.is_cpu else each for each in self._others)]

    def _run_for_gpu(
        self, ordinary: list[torch.Tensor], device: torch.device, settings: Settings, has_kernels: bool
    ) -> list[torch.Tensor]:
        outputs, on_host = [], [*ordinary, *self._shared]
        if has_kernels:
            empty = functools.partial(torch.empty, dtype=torch.uint8, device=device)
            outputs = self._write_outputs(empty, device, settings)
        else:
            on_host[:0] = self._write_outputs(new_bytes, CPU, settings)
        uploaded = cuda.upload(on_host, device) if on_host else []
        if len(uploaded) > 1:  # or a label that the user keeps would keep all the others
            uploaded = list(map(torch.clone, uploaded))
        return [*outputs, *uploaded, *(each.to(device) for each in self._others)]

    def _write_outputs(
        self, allocate: Callable[[int], torch.Tensor], device: torch.device, settings: Settings
    ) -> list[torch.Tensor]:
        """Allocates the outputs' storages as flat bytes, and runs the launches into them."""
        if outputs := list(map(allocate, self._manifest.output_sizes)):
            replay(self._manifest.portions, self._block.read(), outputs, device, settings)
        return outputs


def _number_storages(groups: Sequence[Group]) -> dict[packing.StorageKey, int]:
    """Returns an index for each distinct storage of the groups' outputs."""
    outputs = [[x] if isinstance(x := group.outputs, torch.Tensor) else x for group in groups]
    keys = dict.fromkeys(packing.storage_key(tensor) for tensors in outputs for tensor in tensors)
    return {key: index for index, key in enumerate(keys)}


def _find_faults(sources: Iterable[object], threads: int) -> list[tuple[Name, Exception]]:
    """Decodes each distinct file among the sources, and returns the name and error of those that fail."""
    files = list({id(each): each for each in sources if isinstance(each, File)}.values())
    errors = map_on_threads(fault_of, files, threads)
    return [(file.name, error) for file, error in zip(files, errors, strict=True) if error]


def _as_tensor(data: memoryview) -> torch.Tensor:
    """Returns a flat uint8 view of the data, which may be empty."""
    return torch.frombuffer(data, dtype=torch.uint8) if data else new_bytes(0)
