"""Decode's options, the samples that it looks through, and the memory that it takes."""

import io
import os
import shutil
import struct
import threading
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
import xxhash
from torchvision import tv_tensors
from torchvision.transforms import v2

import dalivision
from dalivision import Decode
from dalivision._io import cache, images
from tests.support import scenarios
from tests.support.files import BROKEN, CPU_LOWERINGS, FILES, JPEG, PHOTO, by_pil, encode
from tests.support.inputs import as_pil, noise, photo
from tests.support.oracle import EACH_KERNELS, LOWERINGS, assert_parity, assert_same, attempt

MASK = encode(PIL.Image.fromarray(noise(97, 131).numpy() % 21).convert("P"), "PNG")


def each_way(decode, sample, **options):
    """Its result in torchvision's Compose, which is also ours in a call and in a batch."""
    result = assert_parity([decode], sample, strict=True, **options)
    batch = dalivision.Compose([decode], num_threads=2, **options).batch([sample] * 5, collate=False)
    assert_same(batch, [result] * 5)
    return result


def stored_values(data, mode=None):
    with PIL.Image.open(io.BytesIO(data)) as image:
        image.info.pop("transparency", None)
        return np.atleast_3d(np.array(image.convert(mode) if mode else image)).transpose(2, 0, 1)


@pytest.mark.parametrize("name", FILES)
def test_modes_are_pils(name):
    for mode, expected in (("L", stored_values(FILES[name], "L")), ("unchanged", stored_values(FILES[name]))):
        result = each_way(Decode(mode=mode), FILES[name])
        assert type(result) is tv_tensors.Image
        if (name, mode) == ("16-bit PNG", "unchanged"):  # it is in colour, of which PIL keeps the high bytes
            result = (result.int() >> 8).byte()
        if (name, mode) == ("16-bit grey PNG", "L"):
            expected = (stored_values(FILES[name]) >> 8).astype(np.uint8)
        is_deep = (name, mode) == ("16-bit grey PNG", "unchanged")  # which Pillow 10 gives as int32
        assert result.numpy().dtype == (np.uint16 if is_deep else expected.dtype)
        assert np.array_equal(result.int().numpy(), expected)


def test_a_mask_is_its_palettes_indices_and_follows_the_image():
    mask = each_way(Decode(mode="mask"), MASK)
    assert type(mask) is tv_tensors.Mask
    assert torch.equal(mask, noise(97, 131) % 21)
    recipe = [Decode(key=0), Decode(key=1, mode="mask"), v2.RandomResizedCrop(40), v2.RandomHorizontalFlip()]
    assert assert_parity(recipe, (JPEG, MASK), strict=True)[1].shape == (40, 40)
    with pytest.raises(OSError, match="a mask has one channel, not 3; turn its colours into class indices"):
        dalivision.Compose([Decode(mode="mask")])(JPEG)


@pytest.mark.parametrize(("key", "ending"), [(None, "name it with key=$"), (0, "that PIL knows$")])
def test_key_is_suggested_only_where_none_is_given(key, ending):
    with pytest.raises(OSError, match=ending):
        dalivision.Compose([Decode(key=key)])(b"a caption", 7)


@CPU_LOWERINGS
def test_a_list_of_frames_is_a_video(operators, tmp_path):
    files = [encode(as_pil(photo(index=n))) for n in range(3)]
    for number, file in enumerate(files):
        (tmp_path / f"{number}.jpg").write_bytes(file)
    for frames in (files, sorted(tmp_path.iterdir())):
        clip = each_way(Decode(key="frames"), {"frames": frames, "label": 1}, operators=operators)["frames"]
        assert type(clip) is tv_tensors.Video
        assert torch.equal(clip, torch.stack([by_pil(file) for file in files]))
    with pytest.raises(OSError, match="the first frame"):
        dalivision.Compose([Decode(key=0)])(([JPEG, encode(PHOTO.reduce(2))], 0))


@pytest.mark.parametrize("sample", [{"__key__": "k0", "jpg": JPEG}, ("a caption", JPEG)])
def test_a_name_before_the_image_is_passed_over(sample):
    result = each_way(Decode(), sample)
    assert torch.equal(result["jpg"] if isinstance(sample, dict) else result[1], by_pil(JPEG))


def test_a_sample_with_several_image_files_asks_for_a_key(tmp_path):
    (image := tmp_path / "photo.jpg").write_bytes(JPEG)
    (mask := tmp_path / "mask.png").write_bytes(MASK)
    for sample in ((image, mask), [str(image), str(mask)], (JPEG, MASK), {"mask": mask, "image": image}):
        with pytest.raises(ValueError, match=r'Decode\(key=1, mode="mask"\)'):
            dalivision.Compose([Decode()]).batch([sample] * 5, collate=False)
    each_way(Decode(), (image, str(image)))  # its name, as a label


@pytest.mark.parametrize("name", ["gone.jpg", "{folder}/gone", "/no/such/folder/gone.dcm"])
def test_a_missing_image_is_never_replaced_by_its_mask(name, tmp_path):
    (path := tmp_path / "mask.png").write_bytes(MASK)
    (image := tmp_path / "photo.jpg").write_bytes(JPEG)
    name, compose = name.format(folder=tmp_path), dalivision.Compose([Decode()])
    for mask in (PIL.Image.new("L", (9, 9)), MASK, str(path)):
        for sample in ((name, mask), {"image": name, "mask": mask}):
            for call in (compose, Decode(), lambda x: compose.batch([x] * 5)):
                with pytest.raises(FileNotFoundError, match=r"key=.*gone"):
                    call(sample)
    rows = [(str(image), PIL.Image.new("L", (9, 9)))] * 4 + [(name, PIL.Image.new("L", (9, 9)))]
    loader = dalivision.DataLoader(rows, 5, collate_fn=list, transform=compose, on_error="skip")
    assert ([len(batch) for batch in loader], loader.skipped) == ([4], [name])


def test_open_files_and_pil_images(tmp_path):
    (path := tmp_path / "photo.jpg").write_bytes(JPEG)
    with open(path, "rb") as file, PIL.Image.open(path) as unread:
        for item in (io.BytesIO(JPEG), file, unread):
            assert torch.equal(each_way(Decode(), (item, 3))[0], by_pil(JPEG))
    for image in (PHOTO, PHOTO.convert("L"), PHOTO.convert("RGBA"), PHOTO.convert("P")):
        assert torch.equal(each_way(Decode(), image), v2.functional.pil_to_tensor(image.convert("RGB")))
    with open(path) as text, pytest.raises(TypeError, match="'rb'"):
        Decode()(text)


def test_threads_may_share_an_open_file():
    file = io.BytesIO(JPEG)
    batch = dalivision.Compose([Decode()], num_threads=2).batch([file] * 40)
    assert torch.equal(batch, by_pil(JPEG).expand(40, -1, -1, -1))


@pytest.mark.parametrize(("min_size", "size"), [(12, (13, 17)), (40, (49, 66)), (49, (97, 131))])
def test_min_size_is_pils_draft(min_size, size):
    image = PIL.Image.open(io.BytesIO(JPEG))
    image.draft("RGB", (min_size, min_size))
    result = each_way(Decode(min_size=min_size), JPEG)
    assert result.shape[1:] == size
    assert torch.equal(result, v2.functional.pil_to_tensor(image))


def test_min_size_refuses_annotations():
    boxes = tv_tensors.BoundingBoxes([[0, 0, 9, 9]], format="XYXY", canvas_size=(97, 131))
    for annotation in (boxes, tv_tensors.Mask(noise(97, 131))):
        for decode in (Decode(min_size=9), dalivision.Compose([Decode(min_size=9)])):
            with pytest.raises(ValueError, match="min_size would shrink"):
                decode(JPEG, annotation)
    with pytest.raises(ValueError, match="min_size would shrink"):
        dalivision.Compose([Decode(key=0, min_size=9), Decode(key=1, mode="mask")])


@pytest.mark.parametrize(
    "options",
    [{"mode": "rgb"}, {"min_size": 0}, {"min_size": 2.5}, {"cache": True}, {"cache": ""}, {"key": []}],
)
def test_nonsense_options_are_refused(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Decode(**options)


@pytest.mark.parametrize("name", ["a\x1b[2J\nParity holds.jpg", os.fsdecode(b"caf\xe9.jpg")])
def test_a_files_name_is_escaped(name, tmp_path):
    (path := tmp_path / name).write_bytes(BROKEN["truncated"])
    compose = dalivision.Compose([Decode()])
    for call in (Decode(), compose, lambda item: compose.batch([item] * 4)):
        with pytest.raises(OSError, match="cannot decode") as caught:
            call(path)
        assert str(caught.value).isprintable()
        assert caught.value.filename == str(path)
    path.write_bytes(JPEG)
    assert "\x1b" not in str(compose.explain(path)).encode().decode()


@pytest.fixture
def decodings(monkeypatch):
    """The thread of each decoding by PIL."""
    seen, decode = [], images._decode
    monkeypatch.setattr(images, "_decode", lambda *args: seen.append(threading.get_ident()) or decode(*args))
    return seen


def test_phone_files_take_the_fast_path(decodings):
    several = encode(PHOTO, "MPO", save_all=True, append_images=[PHOTO.reduce(2)])
    files = [JPEG + b"\0", JPEG + b"\0\0\0\x18ftypmp42" + bytes(9000) + b"\xff\xd9", several, JPEG]
    assert torch.equal(dalivision.Compose([Decode()]).batch(files), by_pil(JPEG).expand(4, -1, -1, -1))
    assert not decodings


def test_only_a_bad_file_is_decoded_again(decodings):
    with pytest.raises(OSError, match="sample 63"):
        dalivision.Compose([Decode()]).batch([*[FILES["PNG"]] * 63, BROKEN["garbled PNG"]])
    assert len(decodings) == 1


@pytest.mark.parametrize("rest", [[], [v2.RandomOrder([v2.Pad(1)])]], ids=["once", "in turn"])
def test_pil_decodes_on_the_threads(rest, monkeypatch):
    meeting, decode = threading.Barrier(2, timeout=60), images._decode
    monkeypatch.setattr(images, "_decode", lambda *args: (meeting.wait(), decode(*args))[1])
    assert len(dalivision.Compose([Decode(), *rest], num_threads=2).batch([FILES["WebP"]] * 6)) == 6


def large_files(folder):
    large = as_pil(photo(375, 500)).resize((5000, 3750))
    jpeg, recipe = encode(large, quality=90), [Decode(), v2.Resize(256), v2.CenterCrop(224)]
    compose = dalivision.Compose(recipe, num_threads=2)
    compose.batch([JPEG, FILES["WebP"]] * 2)
    for data, count in ((jpeg, 32), (jpeg + b"\0", 32), (encode(large, "BMP"), 12)):
        (path := Path(folder, "large")).write_bytes(data)
        with scenarios.measured_memory() as memory:
            assert len(compose.batch([path] * count)) == count
        assert memory.peak < 500e6, memory
        assert memory.kept < 60e6, memory


def test_memory_is_bounded_and_given_back(tmp_path):
    scenarios.run_forked(large_files, tmp_path)


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_the_cache_changes_no_bit_and_spares_decoding(tmp_path, decodings):
    for options in (
        {},
        {"mode": "L"},
        {"mode": "unchanged"},
        {"min_size": 20},
        {"apply_exif_orientation": True},
    ):
        expected = [Decode(**options)(file) for file in FILES.values()]
        compose = dalivision.Compose([Decode(cache=tmp_path, **options)], num_threads=2)
        for _ in range(2):
            decodings.clear()
            assert_same(compose.batch(list(FILES.values()), collate=False), expected)
        assert not decodings


def test_the_cache_notices_a_changed_file(tmp_path):
    path, compose = tmp_path / "photo.bmp", dalivision.Compose([Decode(cache=tmp_path / "cache")])
    for level in (1, 2):
        PIL.Image.new("L", (9, 9), level).save(path)
        os.utime(path, (0, 0))  # of the same size and time
        assert compose(path).unique().tolist() == [level]


@pytest.mark.parametrize(
    "damage",
    [
        lambda _: b"",
        lambda x: x[:-1],
        lambda x: x[:64] + bytes(len(x) - 64),
        lambda x: x[:64] + x[64:][::-1],
        lambda x: x[:999] + bytes(9) + x[1008:],
        bytes.swapcase,
    ],
)
def test_the_cache_mends_a_damaged_entry(damage, tmp_path):
    compose = dalivision.Compose([Decode(cache=tmp_path)])
    compose(JPEG)
    (entry,) = entries(tmp_path)
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert torch.equal(compose(JPEG), by_pil(JPEG))
    assert entry.read_bytes() == whole


def test_the_cache_ignores_another_files_entry(tmp_path):
    compose, files = dalivision.Compose([Decode(cache=tmp_path)]), [JPEG, FILES["PNG"]]
    expected = compose.batch(files)
    shutil.copy(*entries(tmp_path))
    assert torch.equal(compose.batch(files), expected)


def test_processes_share_a_cache_that_is_being_deleted(tmp_path):
    decode, expected = Decode(cache=tmp_path), by_pil(JPEG)
    for number, image in enumerate(
        torch.utils.data.DataLoader([JPEG] * 300, None, collate_fn=decode, num_workers=2)
    ):
        assert torch.equal(image, expected)
        if number % 3 == 0:
            shutil.rmtree(tmp_path, ignore_errors=True)


@pytest.mark.parametrize("problem", ["read-only", "full"])
def test_a_cache_that_cannot_be_written_is_reported_once(problem, tmp_path, monkeypatch, caplog):
    folder = f"/proc/{tmp_path.name}" if problem == "read-only" else tmp_path
    usage = shutil.disk_usage(tmp_path)._replace(total=10**9, free=10**8 + 1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    compose = dalivision.Compose([Decode(cache=folder)])
    assert torch.equal(compose.batch([JPEG] * 6), by_pil(JPEG).expand(6, -1, -1, -1))
    assert not entries(tmp_path)
    assert caplog.text.count("cannot add to the cache") == 1


def test_explain_says_why_pil_images_are_traced_in_turn():
    plan = dalivision.Compose([Decode(), v2.RandomCrop(8)]).explain(PHOTO)
    assert "it is given a PIL image" in " ".join(str(plan).split())


@pytest.mark.parametrize("lowering", EACH_KERNELS)
def test_only_the_rows_of_a_crop_are_read_from_the_cache(lowering, tmp_path, monkeypatch, decodings):
    recipe = [v2.CenterCrop((20, 33)), v2.RandomResizedCrop(9)]
    files = [encode(as_pil(photo(60, 81 + n, n)), "PNG") for n in range(5)]
    expected = attempt(dalivision.Compose([Decode(), *recipe], **LOWERINGS[lowering]).batch, [files], 0).value
    compose = dalivision.Compose([Decode(cache=tmp_path), *recipe], num_threads=2, **LOWERINGS[lowering])
    compose.batch(files[:2])
    assert_same(attempt(compose.batch, [files], 0).value, expected)
    for entry in entries(tmp_path):
        data = entry.read_bytes()
        entry.write_bytes(data[:64] + bytes(2000) + data[2064:-2000])
    with monkeypatch.context() as patch:
        patch.setattr(cache, "fetch", None)
        assert_same(attempt(compose.batch, [files], 0).value, expected)
        assert_same(attempt(compose.batch, [iter(files)], 0).value, expected)
    damaged = bytearray((entry := entries(tmp_path)[0]).read_bytes())
    for at in range(64, len(damaged), 100):
        damaged[at] ^= 128
    entry.write_bytes(damaged)
    decodings.clear()
    assert_same(attempt(compose.batch, [files], 0).value, expected)
    assert decodings


def test_an_entry_of_format_1_is_replaced(tmp_path):
    pixels, options = np.array(PHOTO.convert("RGB")), (1, PIL.__version__, False, ("RGB", None, False))
    key = xxhash.xxh3_128_hexdigest(xxhash.xxh3_128_digest(JPEG) + repr(options).encode())
    contents = struct.pack("<24s3q", b"|u1", *pixels.shape) + pixels.tobytes()
    (tmp_path / key[:2]).mkdir()
    (entry := tmp_path / key[:2] / key[2:]).write_bytes(
        xxhash.xxh3_128_digest(key.encode() + contents) + contents
    )
    assert torch.equal(dalivision.Compose([Decode(cache=tmp_path)])(JPEG), by_pil(JPEG))
    assert entries(tmp_path) == [entry]
    assert entry.read_bytes()[:8] == struct.pack("<q", 2)


def test_a_link_or_a_pipe_in_the_cache_is_not_followed(tmp_path):
    compose = dalivision.Compose([Decode(cache=tmp_path / "cache")])
    compose(JPEG)
    (entry,) = entries(tmp_path / "cache")
    (tmp_path / "other").write_text("mine")
    for put in (os.mkfifo, lambda path: path.symlink_to(tmp_path / "other")):
        entry.unlink(missing_ok=True)
        put(entry)
        assert torch.equal(compose(JPEG), by_pil(JPEG))
    assert (tmp_path / "other").read_text() == "mine"
