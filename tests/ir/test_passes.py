"""What `fuse` makes of steps, and that steps of different kinds are never mistaken for each other."""

import itertools

import pytest
import torch

from dalivision._ir.passes import fuse
from dalivision._ir.steps import (
    Arithmetic,
    Blur,
    Brightness,
    Contrast,
    Convert,
    Copy,
    Crop,
    Equalize,
    Flip,
    Form,
    Invert,
    Normalize,
    Pad,
    Posterize,
    Resize,
    Solarize,
)

FORM, MIRROR, UPSIDE_DOWN = Form(3, 40, 60, torch.uint8), Flip(True, False), Flip(False, True)
NORMALIZE, CONTRAST = Normalize((0.5,) * 3, (2.0,) * 3), Contrast(2, Arithmetic.V2)
WINDOW = Crop(1, 2, 10, 20)


def resize(window=None, flip=None):
    return Resize(
        20, 30, "bilinear", True, Arithmetic.V2, window or Crop(0, 0, 20, 30), flip or Flip(False, False)
    )


@pytest.mark.parametrize(
    ("steps", "fused"),
    [
        ([Copy(), Invert(), Copy()], [Invert()]),
        ([WINDOW, Crop(3, 4, 5, 6)], [Crop(4, 6, 5, 6)]),
        ([Invert(), Brightness(2), WINDOW], [WINDOW, Invert(), Brightness(2)]),
        ([MIRROR, WINDOW], [Crop(1, 38, 10, 20), MIRROR]),
        ([UPSIDE_DOWN, WINDOW], [Crop(29, 2, 10, 20), UPSIDE_DOWN]),
        ([MIRROR, Invert(), Flip(True, True)], [UPSIDE_DOWN, Invert()]),
        ([Pad(-4, -4, 48, 68, "edge", (0,)), WINDOW], [Pad(-3, -2, 10, 20, "edge", (0,))]),
        ([resize(), Invert(), MIRROR, WINDOW], [resize(Crop(1, 8, 10, 20), MIRROR), Invert()]),
        (
            [resize(), Pad(-4, 5, 10, 40, "constant", (0,)), MIRROR],
            [resize(Crop(0, 5, 6, 25), MIRROR), Pad(-4, -15, 10, 40, "constant", (0,))],
        ),
        ([Convert(torch.float32, 2), MIRROR, NORMALIZE], [MIRROR, Convert(torch.float32, 2, 1, NORMALIZE)]),
        (
            [Convert(torch.float32), NORMALIZE, NORMALIZE],
            [Convert(torch.float32, 1, 1, NORMALIZE), NORMALIZE],
        ),
    ],
)
def test_crops_and_flips_move_up_and_neighbours_merge(steps, fused):
    assert fuse(steps, FORM, into_resize=True) == fused


@pytest.mark.parametrize("step", [CONTRAST, Blur(3, 3, 1), Equalize()])
def test_nothing_moves_past_a_step_that_reads_other_pixels(step):
    assert fuse([step, MIRROR, WINDOW], FORM, into_resize=True) == [step, Crop(1, 38, 10, 20), MIRROR]


def test_a_resize_takes_in_nothing_unless_the_backend_allows():
    assert fuse([resize(), WINDOW, MIRROR], FORM, into_resize=False) == [resize(), WINDOW, MIRROR]


def test_steps_of_different_kinds_are_unequal():
    steps = [Copy(), Invert(), Equalize(), Brightness(3), Solarize(3), Posterize(3)]
    assert not any(first == second for first, second in itertools.combinations(steps, 2))
