"""Formats other than TIFF: scaled to 8 bits by default, and otherwise their stored values or an error."""

import shutil
import struct
import sys
import zlib

import numpy as np
import PIL.features
import PIL.Image
import PIL.ImageOps
import pytest
import torch

import dalivision
from dalivision import Decode
from dalivision._base.versions import PILLOW
from dalivision._io import cache
from tests.support.files import (
    FILES,
    JPEG,
    PHOTO,
    assert_decodes_to,
    assert_refused,
    by_pil,
    encode,
    opened,
    png_chunk,
    random_values,
    raw_png,
)

imagecodecs = pytest.importorskip("imagecodecs")
HEIGHT, WIDTH = 12, 16


def bands(count, bits):
    values = random_values((count, HEIGHT, WIDTH), "u1" if bits <= 8 else "u2" if bits <= 16 else "u4", bits)
    values[:, 0, :2] = 0, 2**bits - 1
    return values


def interleaved(values):
    return np.ascontiguousarray(values[0] if len(values) == 1 else values.transpose(1, 2, 0))


def png(values, bits, extra=b"", color_type=None):
    samples = values.transpose(1, 2, 0).reshape(HEIGHT, -1, 1)
    rows = np.packbits((samples >> np.arange(bits)[::-1] & 1).reshape(HEIGHT, -1), axis=1)
    color_type = color_type or {1: 0, 2: 4, 3: 2, 4: 6}[len(values)]
    return raw_png(WIDTH, HEIGHT, bits, [row.tobytes() for row in rows], extra, color_type)


def pnm(values, maximum, is_text=False):
    kind = (2 if is_text else 5) + (len(values) == 3)
    text = b"# a comment\n" + " ".join(map(str, interleaved(values).flat)).encode()
    body = text if is_text else interleaved(values).astype(">u2" if maximum > 255 else "u1").tobytes()
    return b"P%d\n%d %d\n%d\n%b" % (kind, WIDTH, HEIGHT, maximum, body)


GREY = bands(1, 16)
GREY_PNG = png(GREY, 16)


def test_16_bit_grey_is_scaled_as_16_bit_colour_is(tmp_path):
    high = (GREY >> 8).astype("u1")
    assert_decodes_to(png(GREY[[0, 0, 0]], 16), high[[0, 0, 0]])
    transparent = png(GREY, 16, png_chunk(b"tRNS", b"\0\0"))
    for data in (GREY_PNG, transparent, pnm(GREY, 65535)):
        for item in (data, opened(data), opened(data, loads=True)):
            assert_decodes_to(item, high[[0, 0, 0]])
            assert_decodes_to(item, high, mode="L", cache=tmp_path)
            assert_decodes_to(item, GREY, mode="unchanged")
    for order in "<>":
        assert_decodes_to(PIL.Image.fromarray(GREY[0].astype(f"{order}u2")), high, mode="L")
    clip = dalivision.Compose([Decode(key=0, mode="L")])(([GREY_PNG] * 2, 7))[0]
    np.testing.assert_array_equal(clip.numpy(), np.stack([high] * 2), strict=True)


@pytest.mark.parametrize("dtype", ["i4", "f4"])
def test_a_pil_image_of_unknown_range_is_refused_by_default(dtype):
    image = PIL.Image.fromarray(GREY[0].astype(dtype))
    pfm = b"Pf\n%d %d\n-1\n%b" % (WIDTH, HEIGHT, GREY[0, ::-1].astype("<f4").tobytes())
    for item in (image, pfm) if dtype == "f4" and PILLOW >= (10, 3) else (image,):
        assert_refused(item, 'range is unknown.*mode="unchanged"')
        assert_decodes_to(item, GREY.astype(dtype), mode="unchanged")


@pytest.mark.parametrize("count", [1, 2, 3, 4])
@pytest.mark.parametrize("bits", [8, 16])
def test_png_channels(count, bits):
    values, gamma = bands(count, bits), png_chunk(b"gAMA", struct.pack(">I", 100_000))
    transparent = png_chunk(b"tRNS", bytes(2 * count)) if count % 2 else b""
    for extra in (b"", gamma + png_chunk(b"sBIT", b"\5" * count) + transparent):
        assert_decodes_to(png(values, bits, extra), values, mode="unchanged")
        assert_decodes_to(opened(png(values, bits, extra)), values, mode="unchanged")
    assert_refused(png(values, bits)[:-60], "cannot decode", mode="unchanged")


def test_an_interlaced_16_bit_png():
    values = bands(3, 16)
    grids = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]
    passes = [interleaved(values)[y::rows, x::columns].astype(">u2") for y, x, rows, columns in grids]
    pixels = zlib.compress(b"".join(b"\0" + row.tobytes() for each in passes for row in each))
    header = png_chunk(b"IHDR", struct.pack(">II5B", WIDTH, HEIGHT, 16, 2, 0, 0, 1))
    data = GREY_PNG[:8] + header + png_chunk(b"IDAT", pixels) + png_chunk(b"IEND", b"")
    assert_decodes_to(data, values, mode="unchanged")


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_png_labels_of_few_bits(bits):
    labels = bands(1, bits)
    assert_decodes_to(png(labels, bits), labels[0].astype(bool if bits == 1 else "u1"), mode="mask")
    assert_decodes_to(png(labels, bits), labels * (255 // (2**bits - 1)), mode="L")
    palette = png_chunk(b"PLTE", bytes(range(3 * 2**bits)))
    assert_decodes_to(png(labels, bits, palette, color_type=3), labels[0], mode="mask")


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("count", "bits"), [(1, 4), (1, 16), (3, 16)])
def test_stored_values_follow_the_exif_orientation_on_request(orientation, count, bits):
    exif, values = PIL.Image.Exif(), bands(count, bits)
    exif[0x0112] = orientation
    data = png(values, bits, png_chunk(b"eXIf", exif.tobytes()[6:]))
    places = PIL.Image.fromarray(np.arange(HEIGHT * WIDTH, dtype="u1").reshape(HEIGHT, WIDTH))
    places.info["exif"] = exif.tobytes()
    upright = values.reshape(count, -1)[:, np.array(PIL.ImageOps.exif_transpose(places))]
    assert_decodes_to(data, upright, mode="unchanged", apply_exif_orientation=True)
    assert_decodes_to(data, values, mode="unchanged")


@pytest.mark.parametrize("is_text", [False, True])
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("bits", [4, 8, 12, 16])
def test_pnm_of_any_maximum(bits, count, is_text):
    values, maximum = bands(count, bits), 2**bits - 1
    data = pnm(values, maximum, is_text)
    for item in (data, opened(data)):
        assert_decodes_to(item, values, mode="unchanged")
    assert np.abs(Decode()(data).numpy() - values / maximum * 255).max() <= 1
    assert_refused(data[:-30], "cannot decode", mode="unchanged")


@pytest.mark.parametrize("container", ["jp2", "j2k"])
@pytest.mark.parametrize("count", [1, 2, 3, 4, 6])
@pytest.mark.parametrize("bits", [4, 8, 9, 12, 16, 20])
def test_jpeg_2000(bits, count, container):
    values = bands(count, bits)
    data = imagecodecs.jpeg2k_encode(interleaved(values), 0, bitspersample=bits, codecformat=container)
    assert_decodes_to(data, values, mode="unchanged")
    if count > 4:
        assert_refused(data, '6 bands.*mode="unchanged"')
    elif bits >= 8:
        assert_decodes_to(data, (values[[0, 1, 2] if count > 2 else [0, 0, 0]] >> (bits - 8)).astype("u1"))
    assert_refused(data[: len(data) * 2 // 3], "cannot decode", mode="unchanged")


@pytest.mark.parametrize("dtype", ["i1", "i2"])
def test_signed_jpeg_2000(dtype):
    values = random_values((1, HEIGHT, WIDTH), dtype)
    data = imagecodecs.jpeg2k_encode(values[0], 0)
    assert_decodes_to(data, values, mode="unchanged")
    assert_decodes_to(opened(data), values, mode="unchanged")
    assert_refused(data, "range is unknown")


@pytest.mark.skipif("avif" not in PIL.features.get_supported_modules(), reason="this Pillow has no AVIF")
@pytest.mark.parametrize(("count", "bits"), [(1, 10), (3, 8), (3, 10), (3, 12), (4, 10)])
def test_avif(count, bits):
    values = bands(count, bits)
    data = imagecodecs.avif_encode(interleaved(values), 100, bitspersample=bits, speed=10, numthreads=1)
    for item in (data, opened(data)):
        assert_decodes_to(item, values, mode="unchanged")
    assert_decodes_to(data, by_pil(data).numpy())


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_an_animation_is_its_first_frame_only_when_converted(kind):
    data = encode(PHOTO, kind, save_all=True, append_images=[PHOTO.rotate(180)])
    assert_decodes_to(data, by_pil(data).numpy())
    for item in (data, opened(data)):
        assert_refused(item, "several frames", mode="unchanged")


def test_a_phones_second_picture_is_no_frame():
    data = encode(PHOTO, "MPO", save_all=True, append_images=[PHOTO.reduce(2)])
    assert_decodes_to(data, by_pil(data).numpy(), mode="unchanged")


@pytest.mark.parametrize("kind", ["BMP", "DDS", "PCX", "PPM", "SGI", "TGA"])
def test_plain_files_of_other_formats(kind):
    for count in (3,) if kind == "DDS" else (1, 3):
        data = encode(PIL.Image.fromarray(interleaved(bands(count, 8))), kind)
        assert_decodes_to(data, bands(count, 8), mode="unchanged")


def bmp(bits, palette=b""):
    header = struct.pack("<IiiHH4I2I", 40, 8, 2, 1, bits, 0, 0, 0, 0, len(palette) // 4, 0) + palette
    return b"BM" + struct.pack("<III", 0, 0, 14 + len(header)) + header + bytes(range(2 * bits))


FITS_CARDS = ("SIMPLE  = T", "BITPIX  = 16", "NAXIS   = 2", "NAXIS1  = 2", "NAXIS2  = 2", "END")
LOSSY = {
    "16-bit SGI": (encode(PHOTO, "SGI", bpc=2), "scales their bits"),
    "16-bit BMP": (bmp(16), "scales their bits"),
    "16-bit TGA": (struct.pack("<3B5x4H2B", 0, 0, 2, 0, 0, 2, 2, 16, 0) + bytes(40), "scales their bits"),
    "BMP with alpha": (bmp(32), "fourth channel"),
    "DIB with alpha": (bmp(32)[14:], "fourth channel"),
    "4-bit grey BMP": (bmp(4, b"".join(bytes([n, n, n, 0]) for n in range(16))), "4-bit indices"),
    "FITS": ("".join(card.ljust(80) for card in FITS_CARDS).ljust(2880).encode() + bytes(2880), "signs"),
    "PSD": (b"8BPS" + struct.pack(">H6xHIIHH", 1, 5, 2, 2, 8, 3) + bytes(34), "extra channels"),
}


@pytest.mark.parametrize("name", LOSSY)
def test_values_that_pil_would_change_are_refused(name):
    data, cause = LOSSY[name]
    for item in (data, opened(data)):
        assert_refused(item, f"cannot give the stored values.*{cause}", mode="unchanged")


def test_a_deep_jpeg_is_refused_by_its_depth():
    for bits, is_lossless in ((12, False), (16, True)):
        data = imagecodecs.jpeg8_encode(bands(1, bits)[0], bitspersample=bits, lossless=is_lossless)
        for mode in ("RGB", "unchanged"):
            assert_refused(data, f"JPEG of {bits} bits", mode=mode)


def test_a_loaded_image_is_checked_against_its_file(tmp_path):
    path = tmp_path / "image"
    for data in (png(bands(3, 16), 16), png(bands(1, 4), 4), pnm(bands(1, 12), 4095), png(bands(3, 8), 8)):
        path.write_bytes(data)
        with PIL.Image.open(path) as image:
            image.load()
        if data == png(bands(3, 8), 8):
            image.putpixel((0, 0), (1, 2, 3))
            assert Decode(mode="unchanged")(image)[:, 0, 0].tolist() == [1, 2, 3]
        else:
            assert_refused(image, "pass its path or its bytes", mode="unchanged")


def test_the_callers_image_keeps_its_transparency():
    image = opened(FILES["palette PNG"], loads=True)
    for mode in ("RGB", "mask"):
        Decode(mode=mode)(image)
        assert image.info["transparency"] == 3


@pytest.mark.parametrize("missing", ["tifffile", "imagecodecs"])
def test_the_extra_is_named_and_plain_files_do_not_need_it(missing, monkeypatch):
    floats = encode(PIL.Image.fromarray(GREY[0].astype("f4")), "TIFF")
    monkeypatch.setitem(sys.modules, missing, None)
    assert_refused(
        floats, rf'{missing} is missing.*pip install ".\[formats\]"', ImportError, mode="unchanged"
    )
    assert_refused(floats, "range is unknown")
    tiffs = [encode(PHOTO.convert(mode), "TIFF") for mode in ("1", "L", "LA", "P", "RGBA", "CMYK")]
    tiffs += [encode(PHOTO, "TIFF", compression=each) for each in ("tiff_lzw", "tiff_adobe_deflate", "jpeg")]
    for data in (*tiffs, *(data for name, data in FILES.items() if name != "16-bit PNG")):
        for mode in ("RGB", "unchanged"):
            assert Decode(mode=mode)(data).shape[1:] == (97, 131)


@pytest.mark.parametrize(
    ("data", "mode", "wrong", "right"),
    [
        (GREY_PNG, "L", GREY.clip(0, 255).astype("u1"), (GREY >> 8).astype("u1")),
        (png(bands(1, 4), 4), "unchanged", bands(1, 4) * 17, bands(1, 4)),
    ],
    ids=["clipped", "rescaled"],
)
def test_an_earlier_releases_wrong_cache_entry_is_not_read(data, mode, wrong, right, tmp_path):
    cache.fetch(str(tmp_path), data, (mode, None, False), lambda: torch.from_numpy(wrong))
    assert_decodes_to(data, right, mode=mode, cache=tmp_path)


@pytest.mark.parametrize("name", ["baseline", "PNG", "WebP"])
def test_an_earlier_releases_right_cache_entry_is_read(name, tmp_path):
    marked = torch.full((3, 97, 131), 7, dtype=torch.uint8)
    cache.fetch(str(tmp_path), FILES[name], ("RGB", None, False), lambda: marked)
    assert_decodes_to(FILES[name], marked.numpy(), cache=tmp_path)


def test_a_file_system_that_reports_no_size_is_cached_on(tmp_path, monkeypatch, caplog):
    usage = shutil.disk_usage(tmp_path)._replace(total=0, used=0, free=0)  # as ramfs does
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert_decodes_to(JPEG, by_pil(JPEG).numpy(), cache=tmp_path)
    assert sum(path.is_file() for path in tmp_path.rglob("*")) == 1
    assert not caplog.records
