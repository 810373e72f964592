"""The Decode transform."""

import os
from collections.abc import Callable, Hashable
from typing import Any, Literal, get_args

import PIL.Image
import torch
from torchvision import tv_tensors

from .._base.about import PublicModule
from .._base.containers import leaves_of
from .._base.options import parse_count
from .._base.versions import KeyPoints
from . import images
from .encoded import Deferred, Encoded, File, FileItem, Name, failure, name_of, read
from .frames import Pixels, as_tensor
from .images import Reading
from .items import check_key, replace_file

Mode = Literal["RGB", "L", "unchanged", "mask"]
_MODES = get_args(Mode)
_DEFAULTS = {"key": None, "mode": "RGB", "min_size": None, "cache": None, "apply_exif_orientation": False}
_ANNOTATIONS = (tv_tensors.BoundingBoxes, tv_tensors.Mask, KeyPoints)
Opener = Callable[[FileItem, Name, Reading], File | Pixels]


class Decode(torch.nn.Module):
    """Turns a path, bytes or an open file into an RGB uint8 `tv_tensors.Image`.

    The pixels are those of `PIL.Image.open(file).convert("RGB")`. Bytes may also come as a 1-D uint8
    tensor or array, and a PIL image is converted. In a sample such as `(path, label)`, the one file is the
    image. A sample with several image files needs `key`. It works in torchvision's Compose too.

    Args:
        key: the key, index or field name of the item to decode. A list of files there becomes a `Video`.
        mode: "RGB" or "L", as PIL's `convert`, with more than 8 bits scaled to 8. "unchanged" gives the
            stored values, such as 16 bits or alpha. "mask" gives those, or a palette's indices, as a
            `tv_tensors.Mask` of shape (H, W).
        min_size: decode a JPEG at 1/2, 1/4 or 1/8 scale while both sides stay this long, as PIL's `draft`
            does. Boxes, key points or masks in the sample are then an error.
        cache: a folder that keeps decoded pixels for later epochs. It may be deleted at any time.
        apply_exif_orientation: turn the picture as its EXIF tag says. PIL does not.

    Example:
        >>> file = io.BytesIO()
        >>> PIL.Image.new("RGB", (64, 48)).save(file, "JPEG")
        >>> t = dalivision.Compose([dalivision.Decode(), v2.CenterCrop(32)])
        >>> image, label = t(file.getvalue(), 7)
        >>> image.shape
        torch.Size([3, 32, 32])
    """

    __module__ = PublicModule(__name__)

    def __init__(
        self,
        *,
        key: Hashable = None,
        mode: Mode = "RGB",
        min_size: int | None = None,
        cache: str | os.PathLike[str] | None = None,
        apply_exif_orientation: bool = False,
    ) -> None:
        super().__init__()
        check_key(key)
        if mode not in _MODES:
            raise ValueError(f"mode must be one of {', '.join(map(repr, _MODES))}, not {mode!r}")
        if mode == "mask" and min_size is not None:
            raise ValueError("min_size would blur a mask's labels; leave it out")
        if cache is not None and not (isinstance(cache, str | os.PathLike) and os.fspath(cache)):
            raise TypeError(f"cache must be the path of a folder, or None, not {cache!r}")
        self.key, self.mode, self.min_size = key, mode, parse_count("min_size", min_size)
        self.cache = None if cache is None else os.path.expanduser(os.fsdecode(cache))
        self.apply_exif_orientation = apply_exif_orientation

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_DEFAULTS | state)

    def forward(self, *inputs: Any) -> Any:
        return with_decoded(self, inputs if len(inputs) > 1 else inputs[0], None, _by_pil, as_result)

    def extra_repr(self) -> str:
        changed = [name for name, default in _DEFAULTS.items() if getattr(self, name) != default]
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in changed)


def reading_of(t: Decode) -> Reading:
    """Returns the options with which this transform reads a file."""
    return Reading(t.mode, t.min_size, t.apply_exif_orientation, t.cache, t)


def with_decoded(
    t: Decode,
    sample: Any,
    sample_index: int | None,
    open_file: Opener,
    finish: Callable[[File | Pixels, type], object],
) -> Any:
    """Returns the sample with its file replaced by `finish(opened file, the type that it is to have)`."""
    reading = reading_of(t)
    if t.min_size is not None and any(
        issubclass(getattr(leaf, "kind", type(leaf)), _ANNOTATIONS) for leaf in leaves_of(sample, deep=True)
    ):
        raise ValueError(
            "min_size would shrink the image, but not its boxes, key points or masks; leave it out"
        )

    def decode(item: Any) -> object:
        kind, name = tv_tensors.Image, name_of(item, sample_index)
        if isinstance(item, list | tuple):
            kind, found = tv_tensors.Video, images.open_frames(item, sample_index, reading)
        elif not isinstance(item, PIL.Image.Image):
            found = open_file(item, name, reading)  # type: ignore[assignment]
        elif contents := images.unread_contents(item):
            found = open_file(contents, name, reading)  # type: ignore[assignment]
        else:
            found = images.converted(item, reading)
        if t.mode == "mask" and found.shape[-3] != 1:
            cure = "turn its colours into class indices, and save those as a grey or palette PNG"
            raise failure(name, f"a mask has one channel, not {found.shape[-3]}; {cure}")
        return finish(found, tv_tensors.Mask if t.mode == "mask" else kind)

    return replace_file(sample, t.key, decode)


def as_result(found: File | Pixels, kind: type) -> torch.Tensor:
    """Decodes an opened file now, and returns a contiguous tensor of type `kind`."""
    pixels = found.load() if isinstance(found, Deferred) else found
    assert not isinstance(pixels, Encoded)
    tensor = as_tensor(pixels).contiguous()
    return (tensor.squeeze(-3) if kind is tv_tensors.Mask else tensor).as_subclass(kind)


def _by_pil(item: FileItem, name: Name, reading: Reading) -> File | Pixels:
    """Opens a file without DALI, for a `Decode` that is called outside a Compose."""
    data = read(item)
    found = images.inspect(data, name, None, reading)
    return images.decode(data, name, reading) if isinstance(found, Encoded) else found
