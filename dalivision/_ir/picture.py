"""An image, a batch, a clip or a mask whose pixels are yet to be computed."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import PIL.Image
import torch
from torchvision import tv_tensors

from .._base import availability, machine
from .._io.encoded import File
from .._io.frames import CPU, Pixels, copied
from .columns import require
from .passes import leading_window
from .steps import SIXTEEN_BITS, Copy, Crop, Form, Mix, Step
from .strides import INTERLEAVED, FunctionalCall, History, Strides, strides_after
from .trail import Trail

PIL_IMAGE = PIL.Image.Image
PIXEL_DTYPES = (torch.uint8, torch.float32)  # which all steps take
IMAGE_DTYPES = (*PIXEL_DTYPES, *SIXTEEN_BITS)  # which geometry and conversions take
_MASK_DTYPES = (torch.bool, torch.int64, *PIXEL_DTYPES)
_TENSOR_KINDS = (torch.Tensor, tv_tensors.Image, tv_tensors.Video, tv_tensors.Mask)
_PIL_CHANNELS = {"RGB": 3, "L": 1}
_NO_FORM = Form(0, 0, 0, torch.uint8)


class Many(NamedTuple):
    """A placeholder for the sources of all samples, in a picture that a plan holds."""

    are_tensors: bool
    are_files: bool


class Picture:
    """A source, and the steps that are still to be run on it. Only its own methods change it.

    Attributes:
        source: a plain tensor, a PIL image, a file, or the picture that is the segment before this one.
        selection: which of the source's frames to use, if not all.
        start: the form of the source's frames.
        steps: what is still to be done to each frame.
        kind, lead, form: the type, the leading dims and the frame of torchvision's result so far.
        device: where the steps run, and where the result lives.
        keeps_info: whether a PIL result gets the metadata of its source.
        original: the caller's own object, for as long as torchvision would return that same object.
        alias: the state of the lazy image whose memory the result shares, and how many steps that has.
        history: what `torchvision_strides` needs to know.
        owns_source: whether the source is a copy, to which nothing else can write.
        program: the lowered steps, if they hold columns and a plan keeps them for many batches.
        trail: where its pixels have come from, inside a `Track`.
        unsupported_reason: why it can take no steps. It then only holds its `original`.
    """

    __slots__ = (
        "alias", "device", "form", "history", "keeps_info", "kind", "lead", "original", "owns_source",
        "program", "selection", "source", "start", "steps", "trail", "unsupported_reason",
    )  # fmt: skip

    def __init__(self, value: Pixels | File, device: torch.device | None) -> None:
        self.source: Pixels | File | Picture | Many = value
        self.original: object = value
        self.kind: type = type(value)
        self.lead: tuple[int, ...] = ()
        self.steps: tuple[Step, ...] = ()
        self.selection: Sequence[int] | None = None
        self.keeps_info = isinstance(value, PIL_IMAGE)
        self.start = _NO_FORM
        self.program: Any = None
        self.trail: Trail | None = None
        self.alias: tuple[Any, int] | None = None
        self.history: History = None
        self.owns_source = False
        self.device = device or CPU
        if isinstance(value, torch.Tensor):
            self.unsupported_reason = self._take_tensor(value)
            self.device = device or value.device
        elif isinstance(value, PIL_IMAGE):
            self.unsupported_reason = self._take_pil(value)
        else:
            self.kind, self.original, self.unsupported_reason = tv_tensors.Image, None, None
            self.lead, self.start = value.shape[:-3], Form._make((*value.shape[-3:], value.dtype))
        self.form = self.start

    def _take_tensor(self, tensor: torch.Tensor) -> str | None:
        """Sets the source and the form from a tensor. Returns why it is unsupported, or None."""
        if self.kind not in _TENSOR_KINDS:
            return f"the input is a {self.kind.__name__}, a subclass of Tensor"
        if self.kind is not torch.Tensor:
            tensor = self.source = tensor.as_subclass(torch.Tensor)
        if reason := _unreadable_reason(tensor):
            return reason
        if self.is_mask and tensor.ndim > 1:
            tensor = self.source = tensor.unsqueeze(-3)
        shape = tensor.shape
        if len(shape) < 3:
            return f"the input's shape is {tuple(shape)}, not (..., C, H, W)"
        if 0 in shape:
            return "the input has no pixels"
        self.start, self.history = Form(shape[-3], shape[-2], shape[-1], tensor.dtype), tensor.stride()
        if len(shape) > 3:
            self.lead = tuple(shape[:-3])
        if self.is_mask and tensor.dtype not in _MASK_DTYPES:
            return f"their dtype is {tensor.dtype}, not bool, uint8, int64 or float32"
        if tensor.dtype not in IMAGE_DTYPES and not self.is_mask:
            return f"the input's dtype is {tensor.dtype}, not uint8, float32 or one of 16 bits"
        return availability.UNAVAILABLE_REASON

    def _take_pil(self, image: PIL.Image.Image) -> str | None:
        """Loads a PIL image and sets the form from it. Returns why it is unsupported, or None."""
        self.kind = PIL_IMAGE
        if type(image) is not PIL_IMAGE and not type(image).__module__.startswith("PIL."):
            return f"the input is a {type(image).__name__}, a subclass of PIL's Image"
        image.load()  # a broken file is reported here, and loading may change the mode or the size
        if image.mode not in _PIL_CHANNELS:
            return f"the PIL image's mode is {image.mode}, not RGB or L"
        self.start = Form(_PIL_CHANNELS[image.mode], image.height, image.width, torch.uint8)
        return availability.UNAVAILABLE_REASON if self.start.values else "the PIL image has no pixels"

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.lead, *(self.form[1:3] if self.is_mask else self.form[:3]))

    @property
    def is_mask(self) -> bool:
        """Whether it is a `Mask`. Its layers are held as frames of one channel, a dim that `shape` omits."""
        return self.kind is tv_tensors.Mask

    @property
    def frame_count(self) -> int:
        return math.prod(self.lead)

    @property
    def first_source(self) -> Pixels | File | Many:
        """The tensor, PIL image or file at the start of its chain of pending images."""
        return self.source.first_source if isinstance(self.source, Picture) else self.source

    @property
    def starts_from_files(self) -> bool:
        """Whether its pixels come from encoded files, which are still to be decoded."""
        source = self.first_source
        return source.are_files if type(source) is Many else isinstance(source, File)

    @property
    def gpus(self) -> tuple[torch.device, ...]:
        """The CUDA devices that its segments run on."""
        earlier = self.source.gpus if type(self.source) is Picture else ()
        return earlier if self.device == CPU else (*earlier, self.device)

    @property
    def is_view(self) -> bool:
        """Whether the result is just a window of a source tensor."""
        return isinstance(self.source, torch.Tensor) and all(type(step) is Crop for step in self.steps)

    def check_size(self, height: int, width: int) -> None:
        """Raises an out-of-memory error if a result of this size would not fit in RAM."""
        pixel_size = self.frame_count * self.form.channels * self.form.dtype.itemsize
        if type(self.source) is Many:
            require(1.0 * height * width <= machine.memory() / pixel_size, "an output is too large")
        elif (size := pixel_size * height * width) > machine.memory():
            error = MemoryError if self.kind is PIL_IMAGE else RuntimeError
            raise error(
                f"an output of {height}x{width} needs {size / 2**30:,.0f} GiB, more than this process may use"
            )

    def copy(self) -> "Picture":
        """Returns a shallow copy, to which other steps can be appended."""
        new = Picture.__new__(Picture)
        new.restore(self)
        return new

    def restore(self, other: "Picture") -> None:
        """Overwrites all attributes with those of `other`, in place."""
        self.source, self.selection, self.start = other.source, other.selection, other.start
        self.steps, self.kind, self.lead, self.form = other.steps, other.kind, other.lead, other.form
        self.device, self.keeps_info, self.original = other.device, other.keeps_info, other.original
        self.unsupported_reason, self.owns_source = other.unsupported_reason, other.owns_source
        self.trail, self.program, self.alias, self.history = other.trail, None, other.alias, other.history

    def with_source(self, source: Pixels) -> "Picture":
        """Returns a copy with the same steps, for another source of the same form."""
        new = self.copy()
        new.source, new.original = source, source if self.original is self.source else None
        new.owns_source = False
        return new

    def with_steps(self, steps: Sequence[Step]) -> "Picture":
        """Returns a copy with the same source, and these steps in place of its own."""
        new = self.copy()
        new.steps, new.form, new.trail = (), self.start, None
        new.extend(steps)
        return new

    def of_frames(self, part: slice, source: torch.Tensor) -> "Picture":
        """Returns a copy with the same steps for a slice of a clip's frames, which `source` holds."""
        new = self.with_steps(
            [replace(x, weights=x.weights[part]) if type(x) is Mix else x for x in self.steps]
        )
        new.source, new.lead, new.selection = source, (len(source),), None
        return new

    def for_many(self, height: int, width: int) -> "Picture":
        """Returns a picture without steps that stands for a whole batch, with this symbolic size."""
        new = self.copy()
        new.source, new.original = Many(isinstance(self.source, torch.Tensor), self.starts_from_files), None
        new.start = new.form = self.form._replace(height=height, width=width)
        new.steps, new.selection = (), None
        return new

    def continue_from(self, earlier: "Picture") -> None:
        """Makes the result of `earlier` its source."""
        self.source = earlier

    def extend(self, steps: Sequence[Step], call: FunctionalCall | None = None) -> None:
        """Appends steps. Without the `call` that they stand for, they keep the order of dims in memory."""
        self.steps, self.original = (*self.steps, *steps), None
        self.history = [self.history, self.lead, self.form, steps, call]
        for step in steps:
            if self.trail is not None:
                self.trail = self.trail.after(step, self.form)
            if self.alias and (type(step) is not Crop or self.kind is PIL_IMAGE):
                self.alias = None
            self.form = step.form_after(self.form)

    def become(self, kind: type) -> None:
        """Changes the type of the result."""
        if kind is not self.kind:
            if PIL_IMAGE in (kind, self.kind):
                self.alias, self.history = None, INTERLEAVED
            self.kind, self.original, self.keeps_info = kind, None, False

    def mark_contiguous(self) -> None:
        """Records that torchvision's result so far is contiguous."""
        self.history = None

    def torchvision_strides(self) -> Strides:
        """Returns the strides that torchvision's result would have."""
        strides = self.history = strides_after(self.history, (*self.lead, *self.form[:3]))
        return (*strides[:-3], *strides[-2:]) if self.is_mask else strides

    def keep_frames(self, times: Sequence[int]) -> None:
        """Selects these indices along the last leading dim, such as a clip's frames, in place."""
        if any(type(step) is Mix for step in self.steps):
            self.start_segment()  # its weights go by the old numbers of the frames
        length, frames = self.lead[-1], self.selection or range(self.frame_count)
        self.selection = [frames[first + time] for first in range(0, len(frames), length) for time in times]
        self.lead = (*self.lead[:-1], len(times))
        self.extend((Copy(),))
        self.mark_contiguous()

    def start_segment(self, device: torch.device | None = None) -> None:
        """Moves the pending steps to a picture that becomes the source. Later steps run on `device`."""
        self.source, self.start, self.steps, self.selection = self.copy(), self.form, (), None
        self.device, self.original, self.alias = device or self.device, None, None

    def restart_from(self, pixels: torch.Tensor, steps: Sequence[Step]) -> None:
        """Replaces the source with `pixels`, a private copy of the result so far, followed by `steps`."""
        self.source, self.start = pixels.unsqueeze(-3) if self.is_mask else pixels, self.form
        self.steps, self.selection, self.owns_source = tuple(steps), None, True

    def branches(self, count: int) -> list["Picture"]:
        """Returns `count` pictures that continue from this one. Its pending steps run once for them all."""
        first = self.copy()
        if self.steps or isinstance(self.source, File | Picture):
            first.start_segment()
        return [first.copy() for _ in range(count)]

    def split_around(self, kind: type) -> "Picture":
        """Returns an equivalent picture, with each step of this kind in a segment of its own."""
        new = self.with_steps(())
        for step in self.steps:
            if type(step) is kind:
                new.start_segment()
            new.extend((step,))
            if type(step) is kind:
                new.start_segment()
        return new

    def snapshot_input(self) -> None:
        """Copies the window of the source that is still to be read, so that user code may write to that."""
        source = self.source
        if self.owns_source or self.original is not None or self.is_view:
            return
        self.owns_source = True
        if isinstance(source, Picture):
            source.extend((Copy(),))  # a segment reads even a mere view later
            source.snapshot_input()
        elif isinstance(source, Pixels):
            window, self.steps = leading_window(self.steps, self.start)
            top, left = window.top, window.left
            bottom, right = top + window.height, left + window.width
            self.start = window.form_after(self.start)
            if isinstance(source, PIL_IMAGE):
                self.source = _unchecked_crop(source, (left, top, right, bottom))
            else:
                self.source = source[..., top:bottom, left:right].clone()

    @property
    def held_bytes(self) -> int:
        """The bytes that its source takes beyond those that its result would."""
        source = self.first_source
        if isinstance(source, torch.Tensor):
            size = source.nbytes
        elif isinstance(source, PIL_IMAGE):
            size = source.width * source.height * (4 if source.mode == "RGB" else 1)
        else:
            size = len(getattr(source, "data", b""))
        return size - self.frame_count * self.form.values * self.form.dtype.itemsize

    def unshare_result(self) -> None:
        """Ensures that the result does not alias the input."""
        if self.original is not None:
            self.original = copied(self.original)
        elif self.is_view:
            self.extend((Copy(),))


def _unchecked_crop(image: PIL.Image.Image, box: tuple[int, int, int, int]) -> PIL.Image.Image:
    """Crops a PIL image without the decompression bomb check, which a large window would fail."""
    return image._new(image.im.crop(box))


def _unreadable_reason(tensor: torch.Tensor) -> str | None:
    """Returns why the kernels cannot read the tensor's memory directly, or None if they can."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return "the input needs gradients"
    if not (tensor.is_cpu or tensor.is_cuda):
        return f"the input is on the {tensor.device.type} device"
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
        return "the input is not a dense tensor"
    if torch._C._is_tracing() or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return "the call is being traced"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode gradients are being computed"
    return None
