"""`torchvision.transforms`, with `Compose` replaced by dalivision's.

Example:
    >>> from dalivision import transforms
    >>> transforms.Compose([transforms.CenterCrop(4)])(torch.rand(3, 8, 8)).shape
    torch.Size([3, 4, 4])
"""

import typing as _typing

from .._api.compose import Compose as Compose
from .._api.namespace import mirror as _mirror
from . import v2 as v2

if _typing.TYPE_CHECKING:
    from torchvision.transforms import *  # noqa: F403

_mirror(__name__)
