"""A lowered batch gives the bits of `write` in any process, and keeps the rest of its value as it was."""

import dataclasses
import multiprocessing
import os
import pickle
import traceback
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from nvidia.dali import backend
from torchvision import tv_tensors

from dalivision._backends import block, loading
from dalivision._backends.backend import Group
from dalivision._backends.dali import decoder, pool
from dalivision._backends.render import group_of
from dalivision._backends.shipping import LoweredBatch
from dalivision._io import images
from dalivision._io.encoded import BadFileError, Encoded, deferred_clip
from dalivision._ir.columns import Table
from dalivision._ir.steps import Crop, Flip
from tests.support.files import BROKEN, FILES, by_pil
from tests.support.inputs import noise, photo
from tests.support.lowered import (
    SETTINGS,
    TO_FLOAT,
    after_segment,
    assert_all_equal,
    deferred,
    groups_of,
    jpeg,
    jpeg_bytes,
    lowered,
    lowered_in_a_child,
    open_blocks,
    picture_of,
    pictures_of_every_kind,
    resize,
    sent,
    written_one_by_one,
)

CROP = Crop(5, 7, 60, 70)


def shipped(value):
    return sent(LoweredBatch(value, [], SETTINGS)).compute(SETTINGS)


def size_of(batch):
    return len(pickle.dumps(batch))


@pytest.mark.parametrize("batch_size", [None, 3])
@pytest.mark.parametrize("transport", [sent, lambda x: pickle.loads(pickle.dumps(x)), lambda x: x])
def test_it_gives_the_bits_of_write(transport, batch_size):
    pictures, settings = pictures_of_every_kind(), SETTINGS._replace(batch_size=batch_size)
    batch, expected = transport(lowered(pictures, settings)), written_one_by_one(pictures)
    del pictures
    for threads in (1, 2):
        assert_all_equal(batch.compute(settings._replace(threads=threads)), expected)
    assert batch.bad_files() == []


@pytest.mark.parametrize(
    "method", ["fork", *(pytest.param(each, marks=pytest.mark.full) for each in ("spawn", "forkserver"))]
)
def test_it_is_computed_after_the_process_that_lowered_it_has_ended(method):
    expected, inherited = written_one_by_one(pictures_of_every_kind()), open_blocks()
    batch, left_open = lowered_in_a_child(method)
    assert left_open <= inherited + 1  # its sharing thread may not have closed the descriptor yet
    assert open_blocks() > inherited
    assert_all_equal(batch.compute(SETTINGS), expected)


def test_a_batch_whose_sender_has_died_raises_and_leaves_nothing_open():
    def send_and_die():
        theirs.send(LoweredBatch(image, [], SETTINGS))
        os._exit(1)

    context, before, image = multiprocessing.get_context("fork"), open_blocks(), noise(3, 200, 200)
    ours, theirs = context.Pipe()
    child = context.Process(target=send_and_die)
    child.start()
    child.join()
    with pytest.raises((ConnectionError, FileNotFoundError)):
        ours.recv()
    assert open_blocks() == before


def test_neither_results_nor_dropped_batches_keep_a_block():
    before = open_blocks()
    groups = groups_of(pictures_of_every_kind())
    value = [[group.outputs[0] for group in groups], torch.arange(5), noise(3, 700, 700)]
    batches = [sent(LoweredBatch(value, groups, SETTINGS)) for _ in range(3)]
    assert open_blocks() > before
    kept = [batches[0].compute(SETTINGS), batches[1].compute(SETTINGS._replace(threads=1))]
    del batches
    assert open_blocks() == before
    assert_all_equal(kept[0][1:], value[1:])
    assert not any(each.is_shared() for each in kept[0][1:])


def test_it_is_sent_inline_where_no_memfd_can_be_written(monkeypatch):
    def out_of_memory(*arguments):
        raise OSError("no memory")

    before, image = open_blocks(), noise(3, 200, 200)
    monkeypatch.setattr(os, "writev", out_of_memory)
    assert torch.equal(shipped(image), image)
    assert open_blocks() == before


def test_more_pieces_than_one_write_takes():
    tensors = [torch.full([20], number) for number in range(block._MAX_PIECES_PER_WRITE)]
    assert_all_equal(shipped(tensors), tensors)


def test_only_files_and_the_windows_that_are_read_are_sent():
    file, large = jpeg(1, 300, 400), noise(3, 600, 800)
    assert (
        size_of(lowered([picture_of(file, resize(500, 500), TO_FLOAT) for _ in range(3)]))
        < len(file.data) + 5000
    )
    assert size_of(lowered([picture_of(large, Crop(top, 9, 20, 20), TO_FLOAT) for top in (0, 9, 500)])) < 9000
    overlapping = [picture_of(large, Crop(top, top, 500, 500), TO_FLOAT) for top in range(20)]
    assert size_of(lowered(overlapping)) < large.nbytes + 20_000


def test_sources_may_be_modified_once_it_is_lowered():
    image, label = photo().clone(), torch.tensor([1, 2])
    (group,) = groups_of([picture_of(image, Flip(True, False))])
    batch, expected = (
        LoweredBatch([group.outputs[0], label], [group], SETTINGS),
        [image.flip(-1), label.clone()],
    )
    image.zero_(), label.zero_()
    assert_all_equal(batch.compute(SETTINGS), expected)


def test_a_stacked_output_keeps_its_views_and_strides():
    clips, stack = noise(2, 4, 3, 14, 17), torch.empty(2, 3, 4, 14, 17, dtype=torch.uint8)
    picture = picture_of(clips[0], Flip(True, False))
    group = Group(picture, clips, Table(np.zeros((2, 1))), stack.transpose(1, 2))
    whole, same, row = sent(LoweredBatch((stack, stack, stack[1, :, ::2]), [group], SETTINGS)).compute(
        SETTINGS
    )
    assert torch.equal(whole, clips.flip(-1).transpose(1, 2))
    assert same is whole
    assert (whole._base, whole.stride(), row.stride()) == (None, stack.stride(), stack[1, :, ::2].stride())
    assert row.data_ptr() == whole[1].data_ptr()


class Pending(torch.Tensor):
    pass


def test_allocate_puts_new_outputs_in_the_place_of_subclasses():
    def allocate(tensor):
        calls.append(type(tensor))
        if type(tensor) is not Pending:
            return None
        output = torch.empty(3, 60, 70, dtype=torch.uint8)
        image = tv_tensors.Image(output)
        image.note = torch.ones(2)
        return image, [group_of(picture_of(jpeg(), CROP))._replace(outputs=[output])]

    calls, pending = [], torch.empty(0).as_subclass(Pending)
    boxes = tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format="XYWH", canvas_size=(60, 70))
    value = {"image": pending, "again": pending, "boxes": boxes, "label": torch.tensor(3)}
    found = sent(LoweredBatch(value, [], SETTINGS, allocate)).compute(SETTINGS)
    assert calls == [Pending, tv_tensors.BoundingBoxes]
    assert type(found["image"]) is tv_tensors.Image
    assert found["again"] is found["image"]
    assert torch.equal(found["image"], by_pil(jpeg_bytes())[:, 5:65, 7:77])
    assert torch.equal(found["image"].note, torch.ones(2))
    assert (type(found["boxes"]), vars(found["boxes"])) == (tv_tensors.BoundingBoxes, vars(boxes))
    assert torch.equal(found["boxes"], boxes)


@dataclasses.dataclass
class Target:
    boxes: torch.Tensor
    name: str


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_ordinary_tensors_of_any_kind_arrive_unchanged():
    values = torch.arange(24.0).view(4, 6)
    tensors = [
        *(values.clone().to(dtype) for dtype in (torch.bool, torch.bfloat16, torch.int64, torch.complex64)),
        *(values.T, values[1:, 2::2], values[2, 3], values[:1].expand(5, 6), values[:0], torch.empty(0)),
        torch.complex(values, values).conj(),
        values.clone().requires_grad_(),
        torch.nn.Parameter(values.clone()),
        noise(3, 700, 700),
    ]
    found, sparse, target = shipped([tensors, values.to_sparse(), Target(values, "a")])
    assert_all_equal(found, tensors)
    for describe in (type, torch.Tensor.stride, lambda tensor: tensor.requires_grad):
        assert list(map(describe, found)) == list(map(describe, tensors))
    assert torch.equal(sparse.to_dense(), values)
    assert (target.name, target.boxes.tolist()) == ("a", values.tolist())


def test_overlapping_tensors_still_alias_and_others_own_just_their_bytes():
    table = torch.arange(1000, dtype=torch.int32)
    whole, part, as_bytes, apart = shipped(
        [table[:10], table[3:5], table.view(torch.uint8)[1:9], table[500:502]]
    )
    whole.zero_()
    assert (part.sum(), as_bytes.sum(), apart.tolist()) == (0, 0, [500, 501])
    assert apart.untyped_storage().nbytes() == 8


def test_columns_of_a_large_table_are_sent_without_it():
    table = noise(100, 100_000)
    assert size_of(LoweredBatch([table[:, 1], table[:, 2]], [], SETTINGS)) < 2000
    assert_all_equal(shipped([table[:, 1], table[:, 2]]), [table[:, 1], table[:, 2]])


def test_a_large_shared_tensor_is_not_copied():
    images = noise(4, 3, 400, 400).share_memory_()
    batch = LoweredBatch([images, torch.arange(4).share_memory_()], [], SETTINGS)
    message = ForkingPickler.dumps(batch)
    assert len(message) < 2000
    found, labels = pickle.loads(message).compute(SETTINGS)
    images.zero_()
    assert (found.sum(), labels.is_shared()) == (0, False)


def test_dalis_operators_compute_while_it_is_lowered():
    settings = SETTINGS._replace(builtin=True)
    batch = sent(lowered([picture_of(jpeg(), CROP, Flip(True, False))], settings))
    assert_all_equal(batch.compute(settings), [by_pil(jpeg_bytes())[:, 5:65, 7:77].flip(-1)])


def test_a_long_clip_is_computed_while_it_is_lowered(monkeypatch):
    monkeypatch.setattr(loading, "BYTES_PER_THREAD", 50_000)
    clip = noise(9, 3, 97, 131)
    file = deferred_clip(lambda times: (clip[t].permute(1, 2, 0).numpy() for t in times), "a", clip.shape, "")
    batch = lowered(
        [picture_of(file, Crop(1, 2, 8, 9)), after_segment(picture_of(file, CROP), Crop(0, 0, 3, 3))]
    )
    assert size_of(batch) < clip.nbytes // 2
    assert_all_equal(sent(batch).compute(SETTINGS), [clip[..., 1:9, 2:11], clip[..., 5:8, 7:10]])


def test_pil_decodes_a_file_that_dali_refuses():
    refused = Encoded(FILES["GIF"], "a.gif", 97, 131, False)
    assert decoder.is_refused(refused)
    pictures = [picture_of(jpeg(), CROP), picture_of(refused, CROP), picture_of(refused, Crop(20, 30, 9, 90))]
    pixels = by_pil(refused.data)
    expected = [by_pil(jpeg_bytes())[:, 5:65, 7:77], pixels[:, 5:65, 7:77], pixels[:, 20:29, 30:120]]
    assert_all_equal(sent(lowered(pictures)).compute(SETTINGS), expected)


@pytest.mark.parametrize("where", ["while lowering", "while computing"])
def test_bad_files_are_named(where):
    files = [Encoded(BROKEN["garbled PNG"], name, 97, 131, False) for name in ("a.png", "b.png")]
    if where == "while lowering":
        files = [images.inspect(file.data, file.name, None, images.Reading("L")) for file in files]
    batch = sent(lowered([picture_of(each, CROP) for each in (jpeg(), files[0], files[0], files[1])]))
    with pytest.raises(BadFileError, match=r"cannot decode 'a\.png'") as raised:
        batch.compute(SETTINGS)
    assert raised.value.filename == "a.png"
    found = [(name, type(error), error.filename) for name, error in batch.bad_files()]
    assert found == [(name, BadFileError, name) for name in ("a.png", "b.png")]


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [None, flip_a_byte, os.unlink, lambda path: os.truncate(path, 100)])
def test_cache_entries_are_written_while_lowering_and_rebuilt_if_damaged(tmp_path, monkeypatch, damage):
    def batch():
        files = [deferred(jpeg_bytes(index), cache=str(tmp_path)) for index in range(2)]
        pictures = [picture_of(file, crop) for file in files for crop in (CROP, Crop(40, 3, 20, 9))]
        return sent(lowered([*pictures, picture_of(jpeg(), CROP)]))

    pixels = [by_pil(jpeg_bytes(index)) for index in range(2)]
    expected = [each for x in pixels for each in (x[:, 5:65, 7:77], x[:, 40:60, 3:12])]
    first = batch()
    entries = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    assert len(entries) == 2
    if damage:
        damage(next(iter(entries)))
    else:
        monkeypatch.setattr(images, "_decode", None)
    for each in (first, batch()):
        assert_all_equal(each.compute(SETTINGS), [*expected, expected[0]])
        assert {path: path.read_bytes() for path in entries} == entries


def test_a_cache_that_cannot_be_written_gives_the_pixels_all_the_same(tmp_path):
    (tmp_path / "file").touch()
    batch = lowered([picture_of(deferred(jpeg_bytes(), cache=str(tmp_path / "file")), CROP)])
    assert_all_equal(sent(batch).compute(SETTINGS), [by_pil(jpeg_bytes())[:, 5:65, 7:77]])


def test_a_failed_run_leaves_no_native_pipeline_for_a_forked_child_to_destroy():
    graph = pool.Graph(decoder.decoded_window, "cpu", 2, 64)
    inputs = decoder.decoder_inputs([Encoded(b"no image", "bad", 8, 8, False)], [(0, 0, 8, 8)])
    with pytest.raises(decoder.DALI_ERRORS) as caught:
        pool.run(graph, inputs, len)
    held = [x for frame, _ in traceback.walk_tb(caught.tb) for x in frame.f_locals.values()]
    assert held and not any(isinstance(each, backend.Pipeline) for each in held)
