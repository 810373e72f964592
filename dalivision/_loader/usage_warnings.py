"""Notices samples and transforms that would run, but not as their author meant."""

import warnings
from collections.abc import Mapping, Sequence, Sized
from typing import Any

import PIL.Image
import torch
from torch.utils.data import Subset
from torchvision import tv_tensors

from .._base.errors import warn_once
from .._base.options import Transform
from .._base.versions import add_note
from .._driver.pending import PendingBatch
from .._io.encoded import is_file
from .._registry.registry import rule_of

_GETS_THE_LABEL = (
    "dalivision.DataLoader gives a callable the whole (image, label). For the image alone, give it key=0."
)


def warn_if_applied_twice(dataset: object, transform: Transform) -> None:
    """Warns if the dataset already applies the loader's transform."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    if getattr(dataset, "__dict__", {}).get("transform") is transform:
        warnings.warn(
            "the data set has the loader's transform too, so it is applied twice. Take it off the data set.",
            stacklevel=3,
        )


def check_not_collated(fetched: Any) -> None:
    """Raises if a dataset's `__getitems__` has returned a collated batch, and not a list of samples."""
    if isinstance(fetched, Mapping) or _are_columns(fetched):
        raise TypeError(
            "the data set's __getitems__ returned a collated batch, but the transform takes samples. "
            "Return a list of them; or leave transform= out, and call transform.batch(images) on each batch."
        )


def _are_columns(fetched: object) -> bool:
    """Returns whether it is a tensor of labels beside other items of its length, such as stacked images."""
    if not (isinstance(fetched, tuple | list) and any(type(each) is torch.Tensor for each in fetched[:8])):
        return False
    dims = {getattr(each, "ndim", None) for each in fetched}
    are_sized = 0 not in dims and all(isinstance(each, torch.Tensor | list | tuple) for each in fetched)
    return are_sized and 1 in dims and len(dims) > 1 and len(set(map(len, fetched))) == 1


def warn_of_a_batch(owner: object, sample: object) -> None:
    """Warns if a sample looks like a whole batch: several images beside as many labels."""
    items = list(sample.values()) if isinstance(sample, Mapping) else sample
    if not isinstance(items, tuple | list):
        return
    sized = [x for x in items if isinstance(x, Sized) and not is_file(x)]
    lengths = [len(x) for x in sized if getattr(x, "ndim", None) != 0]
    if any(_holds_images(item) and lengths.count(len(item)) > 1 for item in items):
        warn_once(
            owner,
            "with batch_size=None the transform takes each item as one sample, with one file and one draw, "
            "but this one looks like a batch. Have the data set yield single samples, and give the loader a "
            "batch_size. If it is a clip, use tv_tensors.Video, or Decode(key=...) for its files.",
        )


def _holds_images(item: object) -> bool:
    """Returns whether an item is several images: a batched tensor, or a sequence of images or files."""
    if type(item) is torch.Tensor:
        return item.ndim > 3 and len(item) > 1
    return (
        isinstance(item, list | tuple)
        and len(item) > 1
        and all(
            is_file(x) or isinstance(x, PIL.Image.Image | tv_tensors.Image) or getattr(x, "ndim", 0) == 3
            for x in item
        )
    )


def add_hint_for_pairs(error: Exception, values: Sequence[Any], members: Sequence[Transform]) -> None:
    """Adds a note about `key=0` to an error from a callable that was given `(image, label)`."""
    if values and _is_pair(values[0]) and not all(map(rule_of, members)):
        add_note(error, _GETS_THE_LABEL)


def warn_of_changed_labels(owner: object, values: Sequence[Any], pending: PendingBatch) -> None:
    """Warns if a callable changed a label: one that was written for the image alone now gets the pair."""
    for index, result in (
        zip(pending.indices, pending.samples(), strict=True) if pending.has_run_user_code else ()
    ):
        value = values[index]
        if _is_pair(value) and _has_changed(value[1], result):
            warn_once(owner, f"the transform changed a sample's label, or repeated it. {_GETS_THE_LABEL}")


def _is_pair(value: object) -> bool:
    """Returns whether a sample looks like `(image, label)`, with an int for a label."""
    return type(value) is tuple and len(value) == 2 and type(value[1]) is int


def _has_changed(label: int, result: Any) -> bool:
    """Returns whether a transform's result shows that it has changed or duplicated the label."""
    if not isinstance(result, tuple | list):
        return False
    if len(result) > 1 and all(isinstance(x, tuple | list) and len(x) == 2 and x[1] is label for x in result):
        return True
    return type(result[1]) is int and result[1] != label if len(result) == 2 else type(result) is tuple
