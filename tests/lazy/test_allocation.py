"""`allocate` gives an unwritten tensor, and groups that write all of it, for any pending lazy tensor."""

import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from dalivision import Compose
from dalivision._backends.render import write
from dalivision._lazy.allocation import allocate
from dalivision._lazy.session import current_session, outside_sessions
from tests.support.inputs import noise

F = v2.functional


def clip(x):
    return (torch.stack([x, F.vertical_flip(x), x * 2]).float() / 255).permute(1, 0, 2, 3)


def allocated(code, image):
    """Returns what `allocate` makes of the tensors that `code` returns, once written, and the groups."""
    found = []

    def user_code(x):
        lazy, memo = code(F.horizontal_flip(x)), {}
        tensors, groups = zip(*(allocate(each, memo) for each in lazy), strict=True)
        for tensor in tensors:
            tensor.fill_(1)
        outside_sessions(write, [group for own in groups for group in own], current_session().settings)
        found.extend([tensors, groups])
        return lazy

    results = Compose([user_code], lazy=True, strict=True)(image)
    assert all(map(torch.equal, results, found[0]))  # the lazy tensors are as right as before
    return found


WRITABLE = {
    "image": lambda x: x,
    "tv_tensor": tv_tensors.Image,
    "window": lambda x: x[:, 2:9, 1:5],
    "HWC view": lambda x: x.permute(1, 2, 0),
    "HWC copy": lambda x: x.permute(1, 2, 0).contiguous(),
    "stack": lambda x: torch.stack([x, torch.ones(x.shape, dtype=x.dtype), 255 - x]),
    "clip": clip,
    "batch of clips": lambda x: torch.stack([clip(x), clip(255 - x)]),
    "batch of HWC": lambda x: torch.stack([x.permute(1, 2, 0), (x + 1).permute(1, 2, 0)]),
    "plane": lambda x: x[1] * 2,
}
UNWRITABLE = {
    "transposed": lambda x: x.transpose(1, 2).contiguous(),
    "view of transposed": lambda x: torch.stack([x.mT, x.mT + 1])[1, 1:, 2:, ::2].permute(2, 0, 1),
    "stacked last": lambda x: torch.stack([x, x + 1], -1),
    "window of a crop": lambda x: F.center_crop(x, [16, 10])[..., 2:, 3:],
}


@pytest.mark.parametrize("name", WRITABLE | UNWRITABLE)
def test_the_groups_write_what_the_real_tensor_would_hold(name):
    code, image = (WRITABLE | UNWRITABLE)[name], noise(3, 14, 17)
    (tensor,), (groups,) = allocated(lambda x: [code(x)], image)
    expected = code(F.horizontal_flip(image))
    assert groups
    assert type(tensor) is type(expected)
    assert torch.equal(tensor, expected)
    assert name in UNWRITABLE or tensor.stride() == expected.stride()


def test_aliases_share_a_storage_and_their_groups_come_once():
    def code(x):
        stack = torch.stack([x, x + 1])
        stack.note = "kept"
        return [stack[1], stack, stack.transpose(0, 1), stack, x]

    tensors, groups = allocated(code, noise(3, 14, 17))
    assert list(map(len, groups)) == [2, 0, 0, 0, 1]
    assert len({each.untyped_storage().data_ptr() for each in tensors[:4]}) == 1
    assert tensors[1] is tensors[3]
    assert vars(tensors[1]) == {"note": "kept"}


def test_a_stack_of_masks_is_written():
    labels = tv_tensors.Mask(noise(1, 14, 17)[0].long())
    (tensor,), (groups,) = allocated(lambda x: [torch.stack([x, F.vertical_flip(x), labels])], labels)
    assert len(groups) == 3
    assert torch.equal(tensor, torch.stack([labels.flip(-1), labels.flip(-1, -2), labels]))


def test_real_memory_needs_no_groups():
    image, found = noise(3, 14, 17), []

    def code(x):
        computed = x + 1
        computed.sum()
        found.extend(allocate(each, {}) for each in (x, x[:, 2:].permute(1, 2, 0), computed, image, 5))

    Compose([code], lazy=True)(image)
    assert found[0][0] is image
    assert found[1][0].data_ptr() == image[:, 2:].data_ptr()
    assert torch.equal(found[2][0], image + 1)
    assert [groups for _, groups in found[:3]] == [[]] * 3
    assert found[3:] == [None, None]
