"""The Decode transform."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten
from torchvision import tv_tensors

from .encoded import decode_with_pil, is_encoded, name_of, read
from .frames import as_tensor


class Decode(torch.nn.Module):
    """Turns a path, or encoded bytes, into an RGB uint8 `tv_tensors.Image`.

    The pixels are those of `PIL.Image.open(file).convert("RGB")`. Bytes may also come as a 1-D uint8
    tensor or array. In a sample such as `(path, label)`, the first such item is the image.

    Args:
        apply_exif_orientation: turn the picture as its EXIF tag says. PIL does not.

    Example:
        >>> file = io.BytesIO()
        >>> PIL.Image.new("RGB", (64, 48)).save(file, "JPEG")
        >>> t = dalivision.Compose([dalivision.Decode(), v2.CenterCrop(32)])
        >>> image, label = t(file.getvalue(), 7)
        >>> image.shape
        torch.Size([3, 32, 32])
    """

    __module__ = "dalivision"  # pickles then hold no private name

    def __init__(self, *, apply_exif_orientation: bool = False) -> None:
        super().__init__()
        self.apply_exif_orientation = apply_exif_orientation

    def forward(self, *inputs: Any) -> Any:
        leaves, structure = tree_flatten(inputs if len(inputs) > 1 else inputs[0])
        index = find_encoded(leaves)
        image = decode_with_pil(read(leaves[index]), name_of(leaves[index]), self.apply_exif_orientation)
        leaves[index] = tv_tensors.Image(as_tensor(image).contiguous())
        return tree_unflatten(leaves, structure)

    def extra_repr(self) -> str:
        return "apply_exif_orientation=True" if self.apply_exif_orientation else ""


def find_encoded(leaves: Sequence[object]) -> int:
    """The index of the first leaf that is a file."""
    for index, leaf in enumerate(leaves):
        if is_encoded(leaf):
            return index
    found = ", ".join(getattr(leaf, "kind", type(leaf)).__name__ for leaf in leaves) or "nothing"
    raise TypeError(
        f"Decode needs a path, bytes, or a 1-D uint8 tensor or array, but the sample holds: {found}. "
        "ImageFolder yields paths if it is given loader=pathlib.Path."
    )
