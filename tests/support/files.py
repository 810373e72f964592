"""Image files of many kinds, sound and broken, and what PIL reads from them."""

import io
import struct
import zlib

import numpy as np
import PIL.Image
import pytest
import torch

import dalivision
from tests.support.inputs import as_pil, noise, photo

# nvJPEG does not promise libjpeg's bits, so the CUDA path has a test of its own.
CPU_LOWERINGS = pytest.mark.parametrize("operators", ["auto", "builtin"])


def encode(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def by_pil(data):
    """Returns PIL's RGB pixels, except that 16-bit grey is scaled and not clipped."""
    with PIL.Image.open(io.BytesIO(data)) as image:
        if image.mode[0] == "I":
            return torch.from_numpy((np.array(image) >> 8).astype(np.uint8)).repeat(3, 1, 1)
        return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)


def assert_decodes_to(item, expected, **options):
    """Checks the CHW or HW array against Decode on its own, in a Compose's call and in a batch."""
    decode = dalivision.Decode(**options)
    compose = dalivision.Compose([decode], num_threads=2)
    for result in (decode(item), compose(item), *compose.batch([item] * 2)):
        np.testing.assert_array_equal(result.numpy(), expected, strict=True)


def assert_refused(item, message, kind=OSError, **options):
    decode = dalivision.Decode(**options)
    compose = dalivision.Compose([decode], num_threads=2)
    for call in (decode, compose, lambda each: compose.batch([each] * 2)):
        with pytest.raises(kind, match=message):
            call(item)


def random_values(shape, dtype, bits=None):
    """Returns seeded values over the dtype's whole range, or over that of `bits` unsigned bits."""
    generator, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind in "fc":
        return generator.normal(0, 100, shape).astype(dtype)
    if bits or dtype.kind == "b":
        return generator.integers(2 ** (bits or 1), size=shape).astype(dtype)
    return generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def opened(data, loads=False):
    image = PIL.Image.open(io.BytesIO(data))
    if loads:
        image.load()
    return image


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def raw_png(width, height, depth, rows, extra=b"", color_type=2):
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, color_type, 0, 0, 0))
    pixels = png_chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + extra + pixels + png_chunk(b"IEND", b"")


def turned(orientation, kind="JPEG"):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return encode(PHOTO, kind, exif=exif)


PHOTO = as_pil(photo())
JPEG = encode(PHOTO)
FILES = {
    "baseline": JPEG,
    "progressive": encode(PHOTO, progressive=True),
    "4:4:4": encode(PHOTO, subsampling=0),
    "RGB JPEG": encode(PHOTO, keep_rgb=True),
    "restart markers": encode(PHOTO, restart_marker_rows=1),
    "trailing bytes": JPEG + b"\0" * 9,
    "grey JPEG": encode(PHOTO.convert("L")),
    "CMYK JPEG": encode(PHOTO.convert("CMYK")),
    "turned JPEG": turned(6),
    "turned PNG": turned(8, "PNG"),
    "PNG": encode(PHOTO, "PNG"),
    "grey PNG": encode(PHOTO.convert("L"), "PNG"),
    "palette PNG": encode(PHOTO.convert("P"), "PNG", transparency=3),
    "alpha PNG": encode(PIL.Image.fromarray(noise(97, 131, 4).numpy()), "PNG"),
    "1-bit PNG": encode(PHOTO.convert("1"), "PNG"),
    "16-bit grey PNG": encode(PIL.Image.fromarray(noise(97, 131).numpy().astype(np.uint16) * 3), "PNG"),
    "16-bit PNG": raw_png(131, 97, 16, [row.tobytes() for row in noise(97, 131 * 6).numpy()]),
    "gamma PNG": raw_png(
        131, 97, 8, [r.tobytes() for r in noise(97, 393).numpy()], png_chunk(b"gAMA", b"\0\1\0\0")
    ),
    **{kind: encode(PHOTO, kind) for kind in ("WebP", "BMP", "TIFF", "GIF")},
}


PNG = FILES["PNG"]
BROKEN = {
    "empty": b"",
    "text": b"<html>Not Found</html>",
    "header only": JPEG[:200],
    "truncated": JPEG[: len(JPEG) * 3 // 4],
    "truncated progressive": FILES["progressive"][:2000],
    "truncated PNG": PNG[: len(PNG) * 3 // 4],
    "short PNG": raw_png(131, 97, 8, [bytes(393)] * 97)[:-30] + PNG[-12:],
    "garbled PNG": PNG[:200] + bytes(500) + PNG[700:],
    "truncated GIF": FILES["GIF"][:2000],
}
