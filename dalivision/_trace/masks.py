"""Steps for masks. The geometric ops treat a mask's layers as the frames of a clip with one channel."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode

from .._base.versions import KERNEL_REGISTRY, MASKS_HAVE_NEAREST_EXACT
from .._ir.columns import require
from .._ir.picture import Picture
from .._ir.steps import Convert, Step
from .._registry.registry import Api

_WARPS = frozenset({"affine", "rotate", "perspective", "elastic"})
_WIDER = (torch.uint8, torch.int64, torch.float32)
_EXACT = (InterpolationMode.NEAREST_EXACT, InterpolationMode.NEAREST_EXACT.value)


def is_changed_by(functional: Callable[..., object]) -> bool:
    """Returns whether a v2 functional has a kernel for masks. Any other passes them through."""
    return tv_tensors.Mask in KERNEL_REGISTRY[functional]


def is_mask(leaf: object) -> bool:
    """Returns whether a leaf is a `Mask`, real or lazy."""
    return isinstance(leaf, tv_tensors.Mask)


def is_lazy(leaf: object) -> bool:
    """Returns whether a leaf is a lazy mask. Its class is not `Mask`, but equals that."""
    return type(leaf) is not tv_tensors.Mask and type(leaf) == tv_tensors.Mask  # noqa: E721


def steps_of(
    op: Callable[..., Sequence[Step]], mask: Picture, arguments: Mapping[str, Any]
) -> Sequence[Step]:
    """Returns an op's steps for a mask, which v2 resamples by nearest neighbour."""
    steps = _steps_of(op, mask, arguments)
    require(all(step.takes_masks for step in steps), "one of its steps has no rule for masks")
    return steps


def _steps_of(
    op: Callable[..., Sequence[Step]], mask: Picture, arguments: Mapping[str, Any]
) -> Sequence[Step]:
    """Calls the op with the interpolation, and around it the casts, that v2's kernel for masks uses."""
    name, own, fill = op.__name__, dict(arguments), arguments.get("fill")
    if "interpolation" in own:
        is_exact = name == "resize" and MASKS_HAVE_NEAREST_EXACT and own["interpolation"] in _EXACT
        own["interpolation"] = _EXACT[0] if is_exact else InterpolationMode.NEAREST
    largest = 1 if mask.form.dtype is torch.bool else 2**24
    require(
        fill is None or (isinstance(fill, int | float) and fill % 1 == 0 and abs(fill) <= largest),
        "the fill is not a label",
    )
    if mask.form.dtype is not torch.int64 or not (
        name in _WARPS or own.get("padding_mode") in ("edge", "reflect")
    ):
        return op(mask, Api.V2, **own)
    # torchvision takes these through float32, which rounds large labels.
    require(name != "rotate" or own["angle"] % 90, "it turns int64 by a right angle")
    floats = mask.copy()
    floats.extend(there := (Convert(torch.float32),))
    return (*there, *op(floats, Api.V2, **own), Convert(torch.int64))


def conversion(mask: Picture, dtype: torch.dtype | None) -> Sequence[Step] | None:
    """Returns the steps that cast a mask to this dtype, or None if the kernels cannot."""
    if dtype in (None, mask.form.dtype):
        return ()
    return (Convert(dtype),) if dtype in _WIDER and mask.form.dtype.itemsize == 1 else None


def numbered(mask: Picture) -> tv_tensors.Mask:
    """Returns a tiny mask whose layers hold their own indices, to learn which layers a transform drops."""
    return (
        torch.arange(mask.shape[0], device="cpu")
        .view(-1, *[1] * (len(mask.shape) - 1))
        .as_subclass(tv_tensors.Mask)
    )
