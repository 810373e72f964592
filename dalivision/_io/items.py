"""Finds the item of a sample that `Decode` or `DecodeVideo` is to decode."""

import errno
import functools
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import PIL.Image

from .._base.containers import flatten_around, item_of, leaves_of, unflatten, with_item
from .._base.versions import add_note
from .encoded import is_file

VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi"})
_IMAGE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")


def check_key(key: object, name: str = "key") -> None:
    """Raises TypeError unless `key` could name an item of a sample."""
    if isinstance(key, bool) or not isinstance(key, Hashable):
        raise TypeError(f"{name} must be a dict's key, a tuple's index or None, not {key!r}")


def add_file_names(error: Exception, sample: Any) -> None:
    """Adds the sample's paths to an error, so that the user can tell which sample it was."""
    paths = [leaf for leaf in leaves_of(sample, deep=True) if isinstance(leaf, str | os.PathLike)]
    if files := [repr(os.fsdecode(path)) for path in paths if os.path.isfile(path)][:4]:
        add_note(error, f"The sample holds {', '.join(files)}.")


def replace_file(sample: Any, key: Hashable, decode: Callable[[Any], object]) -> Any:
    """Returns a copy of the sample with `decode(file)` in place of its file.

    If the key holds a list of files, `decode` gets that whole list.
    """
    if key is not None:
        item = item_of(sample, key)
        is_list = isinstance(item, list | tuple) and item and all(map(is_file, item))
        return with_item(sample, key, decode(item) if is_list else replace_file(item, None, decode))
    if is_file(sample):
        return decode(sample)
    leaves, structure = flatten_around(
        sample, lambda leaf: is_file(leaf) or isinstance(leaf, PIL.Image.Image)
    )
    index = find_file(leaves)
    leaves[index] = decode(leaves[index])
    return unflatten(leaves, structure)


def find_file(leaves: Sequence[Any]) -> int:
    """Returns the index of the leaf to decode: the first file, or failing that the first PIL image.

    It raises if that might be the wrong one: where there are several image files, or a path whose file is
    missing. Text that looks like no path, such as a caption, is passed over.
    """
    files = [index for index, leaf in enumerate(leaves) if is_file(leaf)]
    candidates = files + [index for index, leaf in enumerate(leaves) if isinstance(leaf, PIL.Image.Image)]
    if not candidates:
        found = ", ".join(getattr(x, "kind", type(x)).__name__ for x in leaves_of(leaves, deep=True))
        raise TypeError(
            "Decode needs a path, bytes, an open file, or a 1-D uint8 tensor or array, but the sample holds: "
            f"{found or 'nothing'}. ImageFolder yields paths if it is given loader=pathlib.Path."
        )
    if len(candidates) == 1:
        return candidates[0]
    index = next((n for n in candidates if not _is_text(leaves[n])), candidates[0])
    chosen = leaves[index]
    if isinstance(chosen, str) and not os.path.exists(chosen):
        problem = "No such file (if the image is another item of the sample, name that with key=)"
        raise FileNotFoundError(errno.ENOENT, problem, chosen)
    if any(_is_another_image(leaves[n], chosen) for n in files if n != index):
        raise ValueError(
            "the sample holds several image files, so say which is meant with key=. Give each a Decode, such "
            'as Decode(key=0) and Decode(key=1, mode="mask"). A key that holds a list of files makes a video.'
        )
    return index


@functools.cache
def image_suffixes() -> frozenset[str]:
    """Returns the file suffixes of the image formats that PIL knows."""
    formats = PIL.Image.registered_extensions()
    readable = {suffix for suffix, kind in formats.items() if kind in PIL.Image.SAVE}
    return frozenset(readable - {".pdf", ".h5", ".hdf", ".eps", ".ps"})


def _suffix(path: str | os.PathLike[str]) -> str:
    return os.path.splitext(os.fsdecode(path))[1].lower()


def _is_text(leaf: object) -> bool:
    """Returns whether a leaf is a string that neither names a file nor looks like the path of a lost one."""
    if not isinstance(leaf, str) or os.path.isfile(leaf):
        return False
    is_path = leaf.startswith(os.sep) or os.path.isdir(os.path.dirname(leaf))
    return not (is_path or _suffix(leaf) in image_suffixes() | VIDEO_SUFFIXES)


def _is_another_image(leaf: object, chosen: object) -> bool:
    """Returns whether a leaf is an image file other than `chosen`. Beside contents, a path is their name."""
    if isinstance(leaf, str | os.PathLike) and isinstance(chosen, str | os.PathLike):
        is_image = _suffix(leaf) in image_suffixes() and os.path.isfile(leaf)
        return is_image and os.fspath(leaf) != os.fspath(chosen)
    return isinstance(leaf, bytes | bytearray) and leaf.startswith(_IMAGE_SIGNATURES)
