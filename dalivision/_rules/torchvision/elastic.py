"""ElasticTransform: a blur of two fields of noise, and a warp by them."""

from collections.abc import Sequence
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from ..._backends.render import render
from ..._base.errors import Declined
from ..._base.versions import ELASTIC_SWAPS_SIDES
from ..._io.frames import CPU
from ..._ir.columns import require
from ..._ir.info import DROP_INFO, if_pil
from ..._ir.picture import IMAGE_DTYPES, Picture
from ..._ir.steps import Arithmetic, Blur, Displace, Step
from ..._random.rng import has_usual_defaults
from ..._registry.registry import Api, translates
from ..._trace.fallback import Fallback
from ..._trace.tracer import Tracer
from ..checks import (
    arithmetic_of,
    fill_levels,
    interpolation_name,
    is_dict,
    is_pair,
    require_full_precision,
    require_one_leading_dim,
)

# Our blur may change the last bit of a coordinate. In a larger image that is more than the bound on floats.
_LARGEST_FLOAT_SIDE = 768


def elastic(
    picture: Picture, api: Api, displacement: torch.Tensor | None, interpolation: object, fill: object
) -> Sequence[Step]:
    """Returns the steps of an elastic warp by `displacement`. Pass None only to see whether it declines."""
    arithmetic, name = (
        Arithmetic.V1 if api is Api.V1 else Arithmetic.V2,
        interpolation_name(interpolation, api),
    )
    require_one_leading_dim(picture, arithmetic_of(picture, api, IMAGE_DTYPES))
    require_full_precision(picture)
    require(name in ("nearest", "bilinear"), f"its {name} interpolation is not translated")
    levels, grid = None if fill is None else fill_levels(fill, picture), torch.empty(0)
    if displacement is not None:
        ys, xs = (torch.linspace((1 - side) / side, (side - 1) / side, side) for side in picture.form[1:3])
        grid = torch.stack([displacement[0, :, :, 0] + xs, displacement[0, :, :, 1] + ys[:, None]])
    return (Displace(grid, name == "bilinear", levels, arithmetic), *if_pil(picture, DROP_INFO))


@translates(v1.ElasticTransform, needs_picture=False, alpha=is_pair, sigma=is_pair)
@translates(v2.ElasticTransform, needs_picture=False, alpha=is_pair, sigma=is_pair, _fill=is_dict)
def _elastic(t: Any, s: Tracer) -> None:
    leaves, options = (
        s.targets,
        {"interpolation": t.interpolation, "fill": t.fill},
    )
    images = [leaf for leaf in leaves if type(leaf) is Picture and not leaf.is_mask]
    try:
        require(images and (s.api is Api.V2 or s.argument is not None), "the sample is not one that it takes")
        require(has_usual_defaults(), "torch's default dtype or device has been changed")
        for image in images:
            s.steps_of(elastic, image, s.with_own_fill(image, {**options, "displacement": None}))
    except Declined as refusal:
        s.fall_back_transform(Fallback(str(refusal), by_design=True))
        return
    height, width = size = s.draw_with(lambda: s.size)
    windows = [int(8 * sigma + 1) | 1 if sigma > 0 else 0 for sigma in t.sigma]
    is_usual = max(windows) // 2 < min(size) and (min(t.sigma) > 1e-3 or not any(windows))
    # Boxes and key points have to be identical, and so then has the displacement.
    has_only_pixels = all(type(leaf) in (Picture, tv_tensors.Mask) for leaf in leaves)
    is_coarse = max(size) <= _LARGEST_FLOAT_SIDE or all(image.form.dtype is torch.uint8 for image in images)
    if is_usual and has_only_pixels and is_coarse:
        fields = s.draw_with(lambda: [_field(t, s, size, window) for window in windows])
        sides = (height, width) if ELASTIC_SWAPS_SIDES else (width, height)
        scaled = [field * alpha / side for field, alpha, side in zip(fields, t.alpha, sides, strict=True)]
        displacement = torch.stack(scaled, dim=1).permute(0, 2, 3, 1)
    elif s.api is Api.V1:
        displacement = s.draw_with(lambda: t.get_params(t.alpha, t.sigma, [height, width]))
    else:
        displacement = s.make_params()["displacement"]
    s.apply(elastic, displacement=displacement, **options)


def _field(t: Any, s: Tracer, size: Sequence[int], window: int) -> torch.Tensor:
    """Draws one axis of the displacement: uniform noise, blurred over `window` pixels."""
    noise = Picture(torch.rand(1, *size) * 2 - 1, CPU)
    if window:
        across, down = t.sigma
        noise.extend(
            [Blur(window, window, down)]
            if across == down
            else [Blur(1, window, across), Blur(window, 1, down)]
        )
    return render([noise], s.settings)[0]
