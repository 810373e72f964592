"""All that differs between the versions of Python, torchvision and Pillow that we support.

torchvision's private names are fetched here too. If one is gone, `MISSING` says so, and every transform
then runs in torchvision.
"""

import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

import PIL
import PIL.ImageFont
import torchvision
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2


def release_of(version: str) -> tuple[int, ...]:
    """Returns the major and minor numbers of a version string."""
    return tuple(int(part) for part in version.split(".")[:2])


NEWEST_TESTED_TORCHVISION = (0, 29)
TORCHVISION, PILLOW = release_of(torchvision.__version__), release_of(PIL.__version__)
MISSING: list[str] = []


def _absent(name: str) -> type:
    """Returns a placeholder class, of which nothing is an instance."""
    return type(name, (), {})


def optional_class(module: Any, name: str) -> Any:
    """Returns the module's class, or a placeholder if this release lacks it."""
    return getattr(module, name, None) or _absent(name)


def _private(module: str, name: str) -> Any:
    """Returns a private name of torchvision's or, if it is gone, a placeholder, and notes it in `MISSING`."""
    try:
        return getattr(importlib.import_module(f"torchvision.{module}"), name)
    except (ImportError, AttributeError):
        MISSING.append(f"{module}.{name}")
        return _absent(name)


def _expect(transform: object, *names: str) -> None:
    """Adds to `MISSING` each of these attributes that the transform lacks."""
    owner = getattr(transform, "__name__", type(transform).__name__)
    MISSING.extend(f"{owner}.{name}" for name in names if not hasattr(transform, name))


_GEOMETRY = "transforms.v2.functional._geometry"
must_return_subclass = _private("tv_tensors._torch_function_helpers", "_must_return_subclass")
fill_for_type = _private("transforms.v2._utils", "_get_fill")
is_pure_tensor = _private("transforms.v2._utils", "is_pure_tensor")
KERNEL_REGISTRY = _private("transforms.v2.functional._utils", "_KERNEL_REGISTRY")
check_interpolation = _private(_GEOMETRY, "_check_interpolation")
parse_crop_size = _private(_GEOMETRY, "_center_crop_parse_output_size")
parse_padding = _private(_GEOMETRY, "_parse_pad_padding")
resized_size = _private(_GEOMETRY, "_compute_resized_output_size")
resizes_bytes_in_fixed_point = _private(_GEOMETRY, "_do_native_uint8_resize_on_cpu")
v1_inverse_affine_matrix = _private("transforms.functional", "_get_inverse_affine_matrix")
v2_inverse_affine_matrix = _private(_GEOMETRY, "_get_inverse_affine_matrix")
v1_expanded_size = _private("transforms._functional_tensor", "_compute_affine_output_size")
v2_expanded_size = _private(_GEOMETRY, "_compute_affine_output_size")
perspective_coefficients = _private("transforms.functional", "_get_perspective_coeffs")
ImageClassification = _private("transforms._presets", "ImageClassification")
ObjectDetection = _private("transforms._presets", "ObjectDetection")
OpticalFlow = _private("transforms._presets", "OpticalFlow")
SemanticSegmentation = _private("transforms._presets", "SemanticSegmentation")
VideoClassification = _private("transforms._presets", "VideoClassification")
_expect(v2.Pad(0), "_fill", "_call_kernel")
_expect(v2.RandomResizedCrop(1), "_log_ratio")
_expect(v2.RandomErasing(), "_log_ratio")
_expect(v2.AutoAugment(), "_policies", "_AUGMENTATION_SPACE")
_expect(v2.RandAugment, "_AUGMENTATION_SPACE")
_expect(v2.TrivialAugmentWide, "_AUGMENTATION_SPACE")
_expect(
    v2.AugMix(), "_AUGMENTATION_SPACE", "_PARTIAL_AUGMENTATION_SPACE", "_PARAMETER_MAX", "_sample_dirichlet"
)
_expect(v1.AugMix(), "_PARAMETER_MAX", "_sample_dirichlet")
for _policy in (v1.AutoAugment, v1.RandAugment, v1.TrivialAugmentWide, v1.AugMix):
    _expect(_policy, "_augmentation_space")

KeyPoints = optional_class(tv_tensors, "KeyPoints")  # from 0.23, as are rotated boxes
is_rotated_format: Callable[[Any], bool] = getattr(tv_tensors, "is_rotated_bounding_format", lambda _: False)
TENSORS_HAVE_LANCZOS = TORCHVISION >= (0, 27)
ELASTIC_SWAPS_SIDES = TORCHVISION < (0, 26)  # it divides the shift along x by the height
MASKS_HAVE_NEAREST_EXACT = "interpolation" in inspect.signature(v2.functional.resize_mask).parameters
PILLOW_EXPORTS_PIXELS = PILLOW >= (11, 3)  # 11.2 has the Arrow export too, but leaks each exported image


def pillow_resizes_height_first(height: int, width: int, new_height: int, new_width: int) -> bool:
    """Returns whether Pillow's vertical pass comes first. The order changes the rounding."""
    if PILLOW >= (13, 0):
        return (new_height < height) & (height - new_height > 2 * (width - new_width))
    return PILLOW >= (12, 2) and (new_height < height) & (height > 100 * width)


def default_font(size: int) -> Any:
    return PIL.ImageFont.load_default(size) if PILLOW >= (10, 1) else PIL.ImageFont.load_default()


def add_note(error: BaseException, note: str) -> None:
    if sys.version_info >= (3, 11):
        error.add_note(note)
    else:
        error.args = (f"{error}\n{note}",)
