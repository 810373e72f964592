"""Finds the item of a sample that a key names, or the file that it holds."""

import copy
import functools
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import PIL.Image
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from .._base.errors import warn_once
from .._base.versions import add_note
from .encoded import is_file

VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi"})
_IMAGE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")
_SURE_LEAVES = frozenset({str, bytes, int, float})


def check_key(key: object, name: str = "key") -> None:
    if isinstance(key, bool) or not isinstance(key, Hashable):
        raise TypeError(f"{name} must be a dict's key, a tuple's index or None, not {key!r}")


def name_files(error: Exception, sample: Any) -> None:
    """Tells which of a data set's many samples a transform has refused."""
    paths = [leaf for leaf in tree_leaves(sample) if isinstance(leaf, str | os.PathLike)]
    if files := [repr(os.fsdecode(path)) for path in paths if os.path.isfile(path)][:4]:
        add_note(error, f"The sample holds {', '.join(files)}.")


def item_of(sample: Any, key: Hashable, name: str = "key") -> Any:
    if isinstance(sample, Mapping):
        if key not in sample:
            raise KeyError(f"{name}={key!r} is not among the sample's keys, {list(sample)}")
    elif not isinstance(sample, tuple | list) or not isinstance(key, int):
        raise TypeError(f"{name}={key!r} names no item of a sample that is a {type(sample).__name__}")
    elif not -len(sample) <= key < len(sample):
        raise IndexError(f"{name}={key} is outside a sample of {len(sample)} items")
    return sample[key]


def with_item(sample: Any, key: Any, item: object) -> Any:
    """A sample like this one, with another item at the key."""
    items = list(sample) if isinstance(sample, tuple) else copy.copy(sample)
    items[key] = item
    return getattr(sample, "_make", type(sample))(items) if isinstance(sample, tuple) else items


def replace_file(sample: Any, key: Hashable, decode: Callable[[Any], object], owner: object = None) -> Any:
    """The sample with its file decoded. `decode` gets a whole list of files if that is what the key holds.

    The `owner`, which is the transform, is warned of a file that is left.
    """
    if key is not None:
        item = item_of(sample, key)
        is_list = isinstance(item, list | tuple) and item and all(map(is_file, item))
        return with_item(sample, key, decode(item) if is_list else replace_file(item, None, decode, owner))
    if is_file(sample):
        return decode(sample)
    is_flat = type(sample) is tuple and all(type(x) in _SURE_LEAVES or is_file(x) for x in sample)
    leaves, structure = (list(sample), None) if is_flat else tree_flatten(sample)  # that takes longer
    index = find_file(leaves, owner)
    leaves[index] = decode(leaves[index])
    return tuple(leaves) if structure is None else tree_unflatten(leaves, structure)


def find_file(leaves: Sequence[Any], owner: object = None) -> int:
    """The index of the first leaf that is a file, or failing that a PIL image."""
    files = [index for index, leaf in enumerate(leaves) if is_file(leaf)]
    if len(files) == 1 and not isinstance(leaves[files[0]], str):
        return files[0]
    images = [index for index, leaf in enumerate(leaves) if isinstance(leaf, PIL.Image.Image)]
    if not files and not images:
        found = ", ".join(getattr(leaf, "kind", type(leaf)).__name__ for leaf in leaves) or "nothing"
        raise TypeError(
            "Decode needs a path, bytes, an open file, or a 1-D uint8 tensor or array, but the sample holds: "
            f"{found}. ImageFolder yields paths if it is given loader=pathlib.Path."
        )
    candidates = files + images
    if len(candidates) == 1:
        return candidates[0]
    # A missing image must not be passed over for the path of its mask.
    has_contents = any(not isinstance(leaves[index], str | os.PathLike) for index in candidates)
    chosen = next((n for n in candidates if not _is_mere_text(leaves[n], has_contents)), candidates[0])
    if owner is not None and any(_is_other_image(leaves[n], leaves[chosen]) for n in files if n != chosen):
        warn_once(
            owner,
            "the sample holds several image files, and only one of them is decoded. Give each a Decode with "
            'its key, such as Decode(key=1, mode="mask"). A key that holds a list of files makes a video.',
        )
    return chosen


@functools.cache
def image_suffixes() -> frozenset[str]:
    readable = {
        suffix for suffix, kind in PIL.Image.registered_extensions().items() if kind in PIL.Image.SAVE
    }
    return frozenset(readable - {".pdf", ".h5", ".hdf", ".eps", ".ps"})


def _suffix(path: str | os.PathLike[str]) -> str:
    return os.path.splitext(os.fsdecode(path))[1].lower()


def _is_mere_text(leaf: object, has_contents: bool) -> bool:
    if not isinstance(leaf, str) or os.path.isfile(leaf):
        return False
    return has_contents or _suffix(leaf) not in image_suffixes() | VIDEO_SUFFIXES


def _is_other_image(leaf: object, chosen: object) -> bool:
    if isinstance(leaf, str | os.PathLike) and isinstance(chosen, str | os.PathLike):
        is_image = _suffix(leaf) in image_suffixes() and os.path.isfile(leaf)
        return is_image and os.fspath(leaf) != os.fspath(chosen)
    return isinstance(leaf, bytes | bytearray) and leaf.startswith(_IMAGE_SIGNATURES)
