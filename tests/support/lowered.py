"""Pictures, groups and lowered batches for tests of the back end."""

import functools
import multiprocessing
import os
import pickle
from multiprocessing.reduction import ForkingPickler

import torch

from dalivision._backends.backend import Group
from dalivision._backends.render import group_of, write
from dalivision._backends.shipping import LoweredBatch
from dalivision._base.options import Settings
from dalivision._io import images
from dalivision._io.encoded import Encoded
from dalivision._ir.picture import Picture
from dalivision._ir.steps import Arithmetic, Blur, Convert, Crop, Flip, Jpeg, Resize
from tests.support.files import encode
from tests.support.inputs import as_pil, noise, photo

SETTINGS = Settings(None, 2, None, False, False)
TO_FLOAT = Convert(torch.float32, divisor=255)


@functools.cache
def jpeg_bytes(index=0, height=97, width=131, **options):
    return encode(as_pil(photo(height, width, index)), **options)


def jpeg(index=0, height=97, width=131):
    return Encoded(jpeg_bytes(index, height, width), f"{index}.jpg", height, width, False)


def deferred(data, **options):
    return images.inspect(data, "deferred", None, images.Reading(**options))


def resize(height, width):
    window, flip = Crop(0, 0, height, width), Flip(False, False)
    return Resize(height, width, "bilinear", True, Arithmetic.V2, window, flip)


def picture_of(source, *steps):
    return Picture(source, None).with_steps(steps)


def after_segment(picture, *steps):
    (branch,) = picture.branches(1)
    branch.extend(steps)
    return branch


def groups_of(pictures):
    """Returns a group for each picture, with an output that is filled with a value that no test expects."""
    outputs = [torch.full(each.shape, 77, dtype=each.form.dtype) for each in pictures]
    return [Group(*group_of(each)[:3], [output]) for each, output in zip(pictures, outputs, strict=True)]


def written_one_by_one(pictures):
    """Returns the pictures' results, with nothing shared between them."""
    groups = groups_of(pictures)
    for group in groups:
        write([group], SETTINGS)
    return [group.outputs[0] for group in groups]


def lowered(pictures, settings=SETTINGS):
    """Returns a lowered batch whose value is the list of the pictures' results."""
    groups = groups_of(pictures)
    return LoweredBatch([group.outputs[0] for group in groups], groups, settings)


def sent(batch):
    """Returns the batch as multiprocessing would deliver it."""
    return pickle.loads(ForkingPickler.dumps(batch))


def pictures_of_every_kind():
    """Returns pictures with each kind of source, with earlier segments, and with steps of DALI's own."""
    crop, large = Crop(5, 7, 60, 70), jpeg(1, 300, 400)
    trunk, shared, clip = picture_of(jpeg(2), resize(50, 60)), photo(), noise(6, 3, 40, 50)
    selected = picture_of(clip, Crop(1, 2, 30, 31))
    selected.keep_frames([4, 0, 4])
    return [
        picture_of(jpeg(), crop, resize(32, 32), TO_FLOAT),
        picture_of(jpeg(3), Crop(3, 100, 50, 4)),
        *(picture_of(large, Crop(top, 2 * top, 64, 64), Flip(True, False)) for top in (3, 100, 41)),
        picture_of(deferred(jpeg_bytes(), mode="L"), crop),
        picture_of(as_pil(photo()), crop, resize(20, 30)),
        picture_of(as_pil(photo()).convert("L"), crop, TO_FLOAT),
        picture_of(noise(3, 80, 90, dtype=torch.float32).mT, crop, Blur(3, 3, 1.0)),
        *(picture_of(shared, Crop(top, top, 80, 90), TO_FLOAT) for top in range(4)),
        selected,
        *(
            after_segment(branch, Crop(top, 0, 9, 9), TO_FLOAT)
            for top, branch in enumerate(trunk.branches(2))
        ),
        picture_of(jpeg(), crop, Jpeg(50), TO_FLOAT),
        after_segment(picture_of(photo(), Jpeg(30), crop), resize(9, 9)),
    ]


def assert_all_equal(found, expected):
    assert len(found) == len(expected)
    for number, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), number
        assert torch.equal(ours, theirs), number


def open_blocks():
    """Returns how many descriptors and mappings of blocks this process holds."""
    with os.scandir("/proc/self/fd") as entries:
        targets = [os.path.realpath(each.path) for each in entries]
    with open("/proc/self/maps") as maps:
        return sum("memfd:dalivision" in line for line in [*targets, *maps])


def _serve(connection):
    connection.send(lowered(pictures_of_every_kind()))
    connection.send(connection.recv() and open_blocks())


def lowered_in_a_child(method):
    """Returns `pictures_of_every_kind` as lowered by a child that has ended, and its last `open_blocks`."""
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    child = context.Process(target=_serve, args=(theirs,), daemon=True)
    child.start()
    theirs.close()
    batch = ours.recv()
    ours.send(True)
    left_open = ours.recv()
    child.join()
    return batch, left_open
