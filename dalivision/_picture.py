"""An image, a batch or a clip whose pixels are yet to be computed."""

import math
import os
from collections.abc import Sequence
from typing import Any

import PIL.Image
import torch
from torchvision import tv_tensors

from . import _availability
from ._encoded import Encoded
from ._steps import Copy, Crop, Form, Step, form_after

CPU = torch.device("cpu")
PIL_IMAGE = PIL.Image.Image
PIXEL_DTYPES = (torch.uint8, torch.float32)
_TENSOR_KINDS = (torch.Tensor, tv_tensors.Image, tv_tensors.Video)
_PIL_CHANNELS = {"RGB": 3, "L": 1}
_NO_FORM = Form(0, 0, 0, torch.uint8)
_MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf


class Picture:
    """A source, and the steps that are still to be run on it.

    `kind`, `lead` and `form` are the type, the leading dims and the frame that torchvision's result
    would have by now. A picture with an `obstacle` takes no steps; it only holds its `original`.
    """

    __slots__ = (
        "builtin", "device", "form", "info", "kind", "lead", "obstacle", "original", "selection", "source",
        "start", "steps",
    )  # fmt: skip

    def __init__(self, value: Any, device: torch.device | None, builtin: bool) -> None:
        self.original: Any = value  # None once the result is no longer this very object
        self.source: Any = value  # a plain tensor, a PIL image, an Encoded or another Picture
        self.kind: type = type(value)
        self.lead: tuple[int, ...] = ()
        self.steps: list[Step] = []
        self.selection: Sequence[int] | None = None  # which of the source's frames to use
        self.info: dict[Any, Any] | None = None
        self.start = _NO_FORM
        self.device = device or CPU
        if isinstance(value, torch.Tensor):
            self.obstacle = self._take_tensor(value)
            self.device = device or value.device
        elif isinstance(value, PIL_IMAGE):
            self.obstacle = self._take_pil(value)
        else:
            self.kind, self.original, self.obstacle = tv_tensors.Image, None, None
            self.start = Form(3, value.height, value.width, torch.uint8)
        self.form = self.start
        self.builtin = builtin or self.device != CPU

    def _take_tensor(self, tensor: torch.Tensor) -> str | None:
        if self.kind not in _TENSOR_KINDS:
            return f"the input is a {self.kind.__name__}, a subclass of Tensor; pass a Tensor, Image or Video"
        if self.kind is not torch.Tensor:
            tensor = self.source = tensor.as_subclass(torch.Tensor)
        if obstacle := _memory_obstacle(tensor):
            return obstacle
        shape = tensor.shape
        if len(shape) < 3:
            return f"the input's shape is {tuple(shape)}, not (..., C, H, W); give it a channel dim"
        if 0 in shape:
            return "the input has no pixels"
        self.start = Form(shape[-3], shape[-2], shape[-1], tensor.dtype)
        if len(shape) > 3:
            self.lead = tuple(shape[:-3])
        if tensor.dtype not in PIXEL_DTYPES:
            return (
                f"the input's dtype is {tensor.dtype}, not uint8 or float32; convert it to one of those first"
            )
        return _availability.OBSTACLE

    def _take_pil(self, image: PIL.Image.Image) -> str | None:
        self.kind, self.info = PIL_IMAGE, image.info
        if type(image) is not PIL_IMAGE and not type(image).__module__.startswith("PIL."):
            return f"the input is a {type(image).__name__}, a subclass of PIL's Image; pass its copy()"
        image.load()  # a broken file is reported here, and loading may change the mode or the size
        if image.mode not in _PIL_CHANNELS:
            return f"the PIL image's mode is {image.mode}, not RGB or L; convert it to one of those first"
        self.start = Form(_PIL_CHANNELS[image.mode], image.height, image.width, torch.uint8)
        return _availability.OBSTACLE if self.start.values else "the PIL image has no pixels"

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.lead, *self.form[:3])

    @property
    def frame_count(self) -> int:
        return math.prod(self.lead)

    @property
    def first_source(self) -> Any:
        """The source of its first stage."""
        return self.source.first_source if type(self.source) is Picture else self.source

    @property
    def is_view(self) -> bool:
        """Whether the result is just a window of a source tensor."""
        return isinstance(self.source, torch.Tensor) and all(type(step) is Crop for step in self.steps)

    def extend(self, steps: Sequence[Step]) -> None:
        self.steps += steps
        self.form = form_after(self.form, steps)
        self.original = None

    def become(self, kind: type) -> None:
        if kind is not self.kind:
            self.kind, self.original, self.info = kind, None, None

    def clone(self) -> "Picture":
        twin = Picture.__new__(Picture)
        twin.original, twin.source, twin.selection, twin.steps = (
            self.original,
            self.source,
            self.selection,
            self.steps[:],
        )
        twin.kind, twin.lead, twin.start, twin.form = self.kind, self.lead, self.start, self.form
        twin.info, twin.device, twin.builtin, twin.obstacle = (
            self.info,
            self.device,
            self.builtin,
            self.obstacle,
        )
        return twin

    def own_source(self) -> None:
        """Copies the pixels that are yet to be read, where other code might change them first."""
        if type(self.source) is Picture:
            self.source.original = None
            self.source.extend((Copy(),))  # a stage reads even a mere view later
            self.source.own_source()
        elif self.original is None and not self.is_view and type(self.source) is not Encoded:
            self.source = self.source.copy() if isinstance(self.source, PIL_IMAGE) else self.source.clone()

    def extend_as_builtin(self, steps: Sequence[Step]) -> None:
        """Adds steps that only DALI has an operator for. On the CPU they are a stage of their own."""
        if self.builtin:
            self.extend(steps)
            return
        self.start_stage()
        self.builtin = True
        self.extend(steps)
        self.start_stage()
        self.builtin, self.original = False, None

    def start_stage(self) -> None:
        """Makes all that has been gathered so far the source of the steps to come."""
        self.source, self.start, self.steps, self.selection = self.clone(), self.form, [], None

    def check_size(self, height: int, width: int) -> None:
        """Refuses a size that would get the process killed, with the error of a failed allocation."""
        size = self.frame_count * self.form.channels * height * width * self.form.dtype.itemsize
        if size > _MEMORY:
            error = MemoryError if self.kind is PIL_IMAGE else RuntimeError
            raise error(
                f"an output of {height}x{width} needs {size / 2**30:,.0f} GiB, more than this machine has"
            )


def _memory_obstacle(tensor: torch.Tensor) -> str | None:
    """Why the pixels cannot just be read from the tensor's memory."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return "the input needs gradients; detach it, or call under torch.no_grad()"
    if not (tensor.is_cpu or tensor.is_cuda):
        return f"the input is on the {tensor.device.type} device; move it to the CPU or a CUDA device"
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
        return "the input is not a dense tensor; make it one"
    if torch._C._is_tracing() or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return "the call is being traced; transform the input before the traced code"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode gradients are being computed; transform the input outside dual_level()"
    return None
