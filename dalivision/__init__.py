"""torchvision's Compose on NVIDIA DALI: the same pictures for the same seed, several times sooner."""

from . import _rules, transforms  # noqa: F401  (importing `_rules` registers the translators)
from ._api.compose import Compose
from ._api.geometry import Geometry
from ._api.pipeline import PipelineCHW
from ._api.track import Track
from ._api.views import Views
from ._base.about import VERSION as __version__  # noqa: F401
from ._base.errors import UnsupportedTransform
from ._io.decode import Decode
from ._io.video.decode import DecodeVideo
from ._loader.loader import DataLoader

__all__ = [
    "Compose",
    "DataLoader",
    "Decode",
    "DecodeVideo",
    "Geometry",
    "PipelineCHW",
    "Track",
    "UnsupportedTransform",
    "Views",
    "transforms",
]
