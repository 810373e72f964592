"""The kernels write into views with any strides between planes and frames, and nowhere else."""

import numpy as np
import pytest
import torch
from torchvision import tv_tensors

from dalivision._backends.backend import Group
from dalivision._backends.cpu.backend import KERNELS
from dalivision._backends.program.launch import can_write_into, lower, part_of
from dalivision._base.options import Settings
from dalivision._ir.columns import ONE_SAMPLE, Table
from dalivision._ir.picture import Picture
from dalivision._ir.steps import Arithmetic, Convert, Crop, Equalize, Flip, Pad, Resize
from tests.support import cuda_on_cpu
from tests.support.inputs import noise
from tests.support.standin.process import missing_tool

SETTINGS = Settings(None, 2, None, False, False)
UNWRITTEN = 77
STEPS = {
    "copy": [],
    "crop": [Crop(1, 2, 9, 11)],
    "flip": [Flip(True, False)],
    "pad": [Pad(-2, -1, 19, 23, "constant", (1, 2, 3))],
    "resize": [Resize(9, 13, "bilinear", True, Arithmetic.V2, Crop(0, 0, 9, 13), Flip(False, False))],
    "convert": [Convert(torch.float32, divisor=255)],
    "equalize": [Equalize()],
}
# Each makes a (T, C, H, W) view from an allocator of any shape.
VIEWS = {
    "CTHW": lambda new, t, c, h, w: new(c, t, h, w).permute(1, 0, 2, 3),
    "THWC": lambda new, t, c, h, w: new(t, h, w, c).permute(0, 3, 1, 2),
    "every other frame": lambda new, t, c, h, w: new(2 * t, c, h, w)[1::2],
    "every other frame, channels last": lambda new, t, c, h, w: new(2 * t, h, w, c)[::2].permute(0, 3, 1, 2),
    "some channels": lambda new, t, c, h, w: new(t, c + 2, h, w)[:, 1:-1],
    "some rows": lambda new, t, c, h, w: new(t, c, h + 3, w)[:, :, 2:-1],
}


def on_the_cpu(groups):
    KERNELS.write(groups, SETTINGS)


def with_cuda_source(groups):
    cuda_on_cpu.run(lower(map(part_of, groups)))


EACH_DEVICE = pytest.mark.parametrize(
    "write",
    [
        on_the_cpu,
        pytest.param(with_cuda_source, marks=pytest.mark.skipif(bool(missing_tool()), reason="needs g++")),
    ],
)


def assert_fills_only_the_view(write, picture, view_of):
    def new(*shape):
        blocks.append(torch.full(shape, UNWRITTEN, dtype=picture.form.dtype))
        return blocks[-1]

    blocks, dense = [], torch.empty(picture.shape, dtype=picture.form.dtype)
    on_the_cpu([Group(picture, [picture.source], ONE_SAMPLE, [dense])])
    view = view_of(new, *picture.shape)
    assert can_write_into(view, picture.is_mask)
    write([Group(picture, [picture.source], ONE_SAMPLE, [view])])
    view_of(new, *picture.shape).copy_(dense)
    assert torch.equal(*blocks)


@EACH_DEVICE
@pytest.mark.parametrize("view", VIEWS)
def test_a_clip_is_written_through_a_view(write, view):
    for steps in STEPS.values():
        picture = Picture(noise(4, 3, 14, 17), None).with_steps(steps)
        assert_fills_only_the_view(write, picture, VIEWS[view])


@EACH_DEVICE
def test_a_masks_layers_are_written_through_a_view(write):
    picture = Picture(tv_tensors.Mask(noise(3, 14, 17)), None).with_steps(STEPS["flip"])
    assert_fills_only_the_view(write, picture, lambda new, n, h, w: new(n, 2, h, w)[:, 1])


def test_bands_of_a_large_frame_are_written_through_a_view():
    picture = Picture(noise(3, 800, 900), None).with_steps(STEPS["convert"])
    assert_fills_only_the_view(on_the_cpu, picture, lambda new, c, h, w: new(c, 2, h, w)[:, 1])


@EACH_DEVICE
def test_a_stacked_batch_of_clips_is_written_through_a_view(write):
    clips, batch = noise(2, 4, 3, 14, 17), torch.zeros(2, 3, 4, 14, 17, dtype=torch.uint8)
    picture = Picture(clips[0], None).with_steps(STEPS["flip"])
    write([Group(picture, clips, Table(np.zeros((2, 1))), batch.transpose(1, 2))])
    assert torch.equal(batch, clips.flip(-1).transpose(1, 2))


def test_views_without_dense_rows_are_refused():
    block = torch.empty(4, 3, 14, 18, dtype=torch.uint8)
    interleaved = block.contiguous(memory_format=torch.channels_last)
    for view in (
        block[..., 1:],
        block[..., ::2],
        block.mT,
        block[:1].expand(4, -1, -1, -1),
        interleaved[:, 1:],
    ):
        assert not can_write_into(view)
        picture = Picture(noise(*view.shape), None)
        if 0 not in view.stride():
            with pytest.raises(ValueError, match="cannot write to an output with strides"):
                on_the_cpu([Group(picture, [picture.source], ONE_SAMPLE, [view])])
    assert can_write_into(interleaved)
    assert not can_write_into(interleaved, is_mask=True)
