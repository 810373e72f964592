"""Decode gives PIL's pixels for files as people really have them."""

import io
import struct
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

import dalivision
from dalivision import Decode
from tests.support.files import BROKEN, CPU_LOWERINGS, FILES, JPEG, by_pil, encode, raw_png, turned
from tests.support.inputs import as_pil, noise, photo
from tests.support.oracle import assert_parity, assert_same, seed_all


@CPU_LOWERINGS
@pytest.mark.parametrize("name", FILES)
def test_pixels_are_pils(name, operators, tmp_path):
    path = tmp_path / "снимок 猫.JPEG"  # whatever it holds
    path.write_bytes(data := FILES[name])
    array = np.frombuffer(data, np.uint8)
    for item in (
        path,
        str(path),
        data,
        bytearray(data),
        memoryview(data),
        array,
        torch.from_numpy(array.copy()),
    ):
        for decode in (Decode(), dalivision.Compose([Decode()], operators=operators, strict=True)):
            image = decode(item)
            assert image.is_contiguous()
            assert torch.equal(image, by_pil(data))


@CPU_LOWERINGS
def test_a_batch_of_all_kinds(operators):
    recipe = [Decode(), v2.RandomCrop((40, 50)), v2.RandomHorizontalFlip(), v2.RandomInvert()]
    samples = [(data, number) for number, data in enumerate(FILES.values())] * 4
    seed_all(0)
    ours = dalivision.Compose(recipe, operators=operators, num_threads=2).batch(samples)
    seed_all(0)
    assert_same(ours, torch.utils.data.default_collate([v2.Compose(recipe)(sample) for sample in samples]))


@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from([0, 1, 2]), st.booleans(), st.data())
def test_a_decoded_window_has_the_bits_of_the_whole(height, width, subsampling, progressive, data):
    file = encode(as_pil(noise(3, height, width)), subsampling=subsampling, progressive=progressive)
    crop = v2.RandomCrop((data.draw(st.integers(1, height)), data.draw(st.integers(1, width))))
    assert_parity([Decode(), crop], file, seed=data.draw(st.integers(0, 999)), strict=True)


@CPU_LOWERINGS
@pytest.mark.parametrize("file_width", [33, 34])
def test_narrow_windows_all_over_a_subsampled_jpeg(operators, file_width):
    file = encode(as_pil(noise(3, 20, file_width)), subsampling=2)
    for size in ((20, 1), (20, 2), (20, 7), (20, 8), (1, 8), (2, 9)):
        crop, images = v2.RandomCrop(size), [by_pil(file)] * 200
        seed_all(0)
        ours = dalivision.Compose([Decode(), crop], operators=operators, strict=True).batch([file] * 200)
        seed_all(0)
        assert torch.equal(ours, torch.stack([crop(image) for image in images]))


@CPU_LOWERINGS
def test_a_window_of_a_progressive_jpeg_that_lacks_scans(operators):
    whole = encode(as_pil(photo()), progressive=True)
    second_scan = whole.index(b"\xff\xda", whole.index(b"\xff\xda") + 2)
    file = whole[:second_scan] + b"\xff\xd9"
    assert_parity([Decode(), v2.CenterCrop(16)], file, operators=operators)


@CPU_LOWERINGS
def test_only_the_kept_window_is_decoded_and_in_the_same_run(operators, runs):
    dalivision.Compose([Decode(), v2.CenterCrop((20, 30)), v2.Resize(8)], operators=operators)(JPEG)
    ((_, inputs),) = runs
    assert inputs["window_shape"].tolist() == [[20, 30]]


def test_the_first_encoded_item_is_the_image():
    sample = {"label": torch.tensor([1, 2]), "file": JPEG, "caption": "a cup"}
    assert assert_parity([Decode(), v2.Resize(20)], sample)["caption"] == "a cup"
    assert_parity([Decode(), v2.Resize(20)], torch.frombuffer(bytearray(JPEG), dtype=torch.uint8), 3)
    assert_parity([Decode(), v1.CenterCrop(20), v1.ConvertImageDtype(torch.float32)], JPEG)
    for decode in (Decode(), dalivision.Compose([Decode()])):
        with pytest.raises(TypeError, match="Decode needs a path"):
            decode(photo(), 3)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_an_option(orientation):
    data = turned(orientation)
    upright = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data)))
    ours = assert_parity([Decode(apply_exif_orientation=True)], data)
    assert torch.equal(ours, v2.functional.pil_to_tensor(upright))


@CPU_LOWERINGS
@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_and_the_next_call_works(name, operators, tmp_path):
    path = tmp_path / "broken.jpg"
    path.write_bytes(BROKEN[name])
    top = v2.Lambda(lambda image: image[..., :8, :])
    compose = dalivision.Compose([Decode(), v2.CenterCrop((8, 8))], operators=operators)
    for decode in (compose, v2.Compose([Decode(), top])):
        with pytest.raises(OSError, match=r"broken\.jpg"):
            decode(path)
    with pytest.raises(OSError, match="sample 2 of the batch"):
        compose.batch([JPEG, JPEG, BROKEN[name], JPEG])
    assert torch.equal(compose(JPEG), v2.CenterCrop(8)(by_pil(JPEG)))


@CPU_LOWERINGS
@pytest.mark.parametrize("name", ["baseline", "progressive", "restart markers", "PNG"])
def test_damaged_files_give_pils_pixels_or_an_error(name, operators):
    generator, compose = np.random.default_rng(0), dalivision.Compose([Decode()], operators=operators)
    for _ in range(400):
        data = bytearray(FILES[name])
        data[generator.integers(generator.choice([700, len(data)]))] = generator.choice(
            [0, 255, generator.integers(256)]
        )
        try:
            expected = Decode()(data)
        except (OSError, PIL.Image.DecompressionBombError) as error:
            with pytest.raises(type(error)):
                compose(data)
        else:
            assert torch.equal(compose(data), expected)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"gone\.jpg"):
        dalivision.Compose([Decode()]).batch([JPEG, tmp_path / "gone.jpg"])


@pytest.mark.parametrize("side", [10_000, 60_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bomb_is_refused_by_its_header(side, runs):
    size_at = JPEG.index(b"\xff\xc0") + 5
    for bomb in (
        JPEG[:size_at] + struct.pack(">HH", side, side) + JPEG[size_at + 4 :],
        raw_png(side, side, 8, []),
    ):
        for decode in (Decode(), dalivision.Compose([Decode()])):
            with pytest.raises(PIL.Image.DecompressionBombError, match="MAX_IMAGE_PIXELS"):
                decode(bomb)
    assert not runs


def test_image_folder_in_an_ordinary_loader(tmp_path):
    for number in range(6):
        (tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        as_pil(photo(60 + number, 80, number)).save(tmp_path / "ab"[number % 2] / f"{number}.jpg")
    epochs = []
    for compose in (dalivision.Compose, v2.Compose):
        seed_all(0)
        folder = datasets.ImageFolder(
            tmp_path, loader=Path, transform=compose([Decode(), v2.RandomResizedCrop(32)])
        )
        epochs.append(list(torch.utils.data.DataLoader(folder, batch_size=4, shuffle=True)))
    assert_same(*epochs)
