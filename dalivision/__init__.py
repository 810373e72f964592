"""torchvision's Compose on NVIDIA DALI: the same pictures for the same seed, several times sooner."""

from . import transforms
from ._compose import Compose
from ._decode import Decode
from ._errors import UnsupportedTransform
from ._loader import DataLoader
from ._pipeline import PipelineCHW

__all__ = ["Compose", "DataLoader", "Decode", "PipelineCHW", "UnsupportedTransform", "transforms"]
