"""`torchvision.transforms.v2`, with `Compose` replaced by dalivision's.

Example:
    >>> from dalivision.transforms import v2
    >>> v2.Compose([v2.CenterCrop(4)])(torch.rand(3, 8, 8)).shape
    torch.Size([3, 4, 4])
"""

import typing as _typing

from .._api.compose import Compose as Compose
from .._api.namespace import mirror as _mirror

if _typing.TYPE_CHECKING:
    from torchvision.transforms.v2 import *  # noqa: F403

_mirror(__name__)
