"""Decode gives a TIFF's stored values as tifffile reads them, or its colours, or a clear error."""

import io
import itertools
import logging

import numpy as np
import PIL.Image
import pytest
import torch
from torchvision.transforms import v2

import dalivision
from dalivision import Decode
from dalivision._base.versions import PILLOW
from tests.support.files import (
    PHOTO,
    assert_decodes_to,
    assert_refused,
    by_pil,
    encode,
    opened,
    random_values,
)
from tests.support.oracle import assert_parity

tifffile = pytest.importorskip("tifffile")
HEIGHT, WIDTH = 19, 37
DTYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
COMPRESSIONS = [
    {},
    {"compression": "lzw"},
    {"compression": "zlib", "predictor": True},
    {"compression": "packbits"},
    {"compression": "zstd" if PILLOW >= (12, 0) else "lzma"},  # older wheels lack Zstandard
]
LAYOUTS = [{"rowsperstrip": 5}, {"tile": (16, 16)}]


def bands(count, dtype="u1", bits=None):
    return random_values((count, HEIGHT, WIDTH), dtype, bits)


def tiff(values, planar=False, photometric="minisblack", **options):
    """Returns a one-page file of these CHW values."""
    if len(values) > 1:
        options["planarconfig"] = "separate" if planar else "contig"
    file, array = (
        io.BytesIO(),
        values[0] if len(values) == 1 else values if planar else values.transpose(1, 2, 0),
    )
    tifffile.imwrite(file, array, photometric=photometric, **options)
    return file.getvalue()


def pages(*arrays, **options):
    """Returns a file with a page for each array. Each may come in a pair with options of its own."""
    file = io.BytesIO()
    with tifffile.TiffWriter(file, **options) as writer:
        for each in arrays:
            array, own = each if isinstance(each, tuple) else (each, {})
            writer.write(array, **own)
    return file.getvalue()


def variants(dtype):
    """Yields the options for each byte order, compression and layout."""
    for order, compression, layout in itertools.product("<>", COMPRESSIONS, LAYOUTS):
        if not ("predictor" in compression and dtype in ("u8", "i8")):  # which tifffile does not write
            yield {"byteorder": order, **compression, **layout}


@pytest.mark.parametrize("dtype", DTYPES)
def test_stored_values_of_every_dtype_order_compression_layout_and_band_count(dtype):
    decode = Decode(mode="unchanged")
    kinds = [
        (1, "minisblack"),
        (1, "miniswhite"),
        (2, "minisblack"),
        (3, "rgb"),
        (4, "rgb"),
        (13, "minisblack"),
    ]
    for (count, photometric), planar, options in itertools.product(kinds, (False, True), variants(dtype)):
        values = bands(count, dtype)
        data = tiff(values, planar, photometric, **options)
        case = f"{count} {photometric} {planar=} {options}"
        np.testing.assert_array_equal(decode(data).numpy(), values, case, strict=True)


@pytest.mark.parametrize("dtype", [*DTYPES, "bool"])
def test_each_dtype_through_a_compose_a_cache_and_as_a_mask(dtype, tmp_path):
    for count, planar in ((1, False), (13, False), (13, True))[: 1 if dtype == "bool" else 3]:
        values = bands(count, dtype)
        data = tiff(values, planar, byteorder=">", compression="zlib")
        assert_decodes_to(data, values, mode="unchanged")
        assert_decodes_to(data, values, mode="unchanged", cache=tmp_path)
        if count == 1:
            assert_decodes_to(data, values[0], mode="mask")
            assert_decodes_to(data, values[0], mode="mask", cache=tmp_path)


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "f4"])
@pytest.mark.parametrize("planar", [False, True])
def test_bands_are_cropped_and_flipped_natively(dtype, planar, tmp_path):
    data = tiff(bands(13, dtype), planar)
    for cache in (None, tmp_path, tmp_path):
        recipe = [Decode(mode="unchanged", cache=cache), v2.RandomCrop(9), v2.ToDtype(torch.float32)]
        assert assert_parity([*recipe, v2.RandomHorizontalFlip(1)], data, strict=True).shape == (13, 9, 9)


@pytest.mark.parametrize("extra", ["unspecified", "assocalpha", "unassalpha"])
@pytest.mark.parametrize(("count", "photometric"), [(2, "minisblack"), (4, "rgb"), (5, "separated")])
def test_extra_samples_are_kept_and_never_unpremultiplied(extra, count, photometric):
    for dtype, planar in itertools.product(("u1", "u2"), (False, True)):
        values = bands(count, dtype)
        assert_decodes_to(tiff(values, planar, photometric, extrasamples=[extra]), values, mode="unchanged")


@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
@pytest.mark.parametrize("bits", [2, 4, 10, 12, 14])
def test_odd_depths_are_stored_values_or_scaled(bits, photometric):
    values = bands(1, "u1" if bits < 8 else "u2", bits)
    data = tiff(values, photometric=photometric, bitspersample=bits)
    assert_decodes_to(data, values[0], mode="mask")
    grey = (values >> (bits - 8) if bits > 8 else values * (255 // (2**bits - 1))).astype("u1")
    assert_decodes_to(data, grey if photometric == "minisblack" else 255 - grey, mode="L")


def test_other_photometrics_and_containers():
    palette = {"photometric": "palette", "colormap": random_values((3, 256), "u2")}
    for values, options in (
        (bands(1), palette),
        (bands(1, "bool"), {"photometric": "miniswhite"}),
        (bands(3), {"photometric": "cielab"}),
        (bands(3), {"photometric": "ycbcr", "subsampling": (1, 1)}),
        (bands(4), {"photometric": "separated"}),
        (bands(1), {"bigtiff": True}),
        (bands(1), {"bigtiff": True, "byteorder": ">"}),
        (bands(1), {"compression": "packbits", "predictor": True}),
        (bands(1, "f4"), {"compression": "lerc"}),
        (bands(2, "c8"), {}),
    ):
        assert_decodes_to(tiff(values, **options), values, mode="unchanged")
    for options in ({"compression": "group4"}, {}):
        bilevel = PHOTO.convert("1")
        assert_decodes_to(encode(bilevel, "TIFF", **options), np.array(bilevel) != 0, mode="mask")
    lossy = tiff(np.array(PHOTO).transpose(2, 0, 1), photometric="rgb", compression="jpeg")
    assert_decodes_to(lossy, by_pil(lossy).numpy(), mode="unchanged")


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_unsigned_colours_are_scaled_to_8_bits_by_default(dtype):
    decode = Decode()
    kinds = [(1, "minisblack"), (1, "miniswhite"), (2, "minisblack"), (3, "rgb"), (4, "rgb"), (8, "rgb")]
    for (count, photometric), planar, options in itertools.product(kinds, (False, True), variants(dtype)):
        values = bands(count, dtype)
        scaled = (values >> 8).astype("u1") if dtype == "u2" else values
        shown = scaled[:3] if photometric == "rgb" else scaled[[0, 0, 0]]
        expected = 255 - shown if photometric == "miniswhite" else shown
        extra = ["unspecified"] * (count - (3 if photometric == "rgb" else 1))
        data = tiff(values, planar, photometric, extrasamples=extra, **options)
        case = f"{count} {photometric} {planar=} {options}"
        np.testing.assert_array_equal(decode(data).numpy(), expected, case, strict=True)


def test_compressions_that_pil_lacks_are_converted():
    for options in ({"compression": "webp", "compressionargs": {"lossless": True}}, {"compression": "lerc"}):
        assert_decodes_to(tiff(bands(3), photometric="rgb", **options), bands(3))


def test_the_tiles_that_a_sparse_file_omits_are_zero():
    file, tile, expected = io.BytesIO(), bands(1)[0, :16, :16], np.zeros((1, 16, 32), "u1")
    tifffile.imwrite(file, iter([tile, None]), shape=(16, 32), dtype="u1", tile=(16, 16))
    expected[0, :, :16] = tile
    for mode in ("L", "unchanged"):
        assert_decodes_to(file.getvalue(), expected, mode=mode)


def test_16_bit_planes_are_converted_through_a_compose():
    values = bands(3, "u2")
    data, high = tiff(values, True, "rgb"), (values >> 8).astype("u1")
    assert_decodes_to(data, high)
    grey = PIL.Image.fromarray(high.transpose(1, 2, 0)).convert("L")
    assert_decodes_to(data, np.array(grey)[None], mode="L")


@pytest.mark.parametrize("dtype", ["i1", "i2", "u4", "i4", "f2", "f4", "f8"])
def test_an_unknown_range_is_refused_by_default(dtype):
    for count, mode, options in ((1, "RGB", {}), (3, "L", {"bigtiff": True, "byteorder": ">"})):
        data = tiff(bands(count, dtype), photometric="rgb" if count == 3 else "minisblack", **options)
        assert_refused(data, 'range is unknown.*mode="unchanged"', mode=mode)


@pytest.mark.parametrize("planar", [False, True])
def test_bands_that_are_no_colours_are_refused_by_default(planar, caplog):
    with caplog.at_level(logging.WARNING):
        data = tiff(bands(13), planar, compression="zlib")
        assert_refused(data, '13 bands.*mode="unchanged"')
        assert_decodes_to(data, bands(13), mode="unchanged")
    assert not caplog.records


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_pages_are_bands(dtype):
    values = bands(13, dtype)
    for data in (pages(values), pages(*values), pages(values, imagej=True), pages(values, ome=True)):
        assert_decodes_to(data, values, mode="unchanged")
        assert_decodes_to(opened(data), values, mode="unchanged")
        assert_refused(data, "a mask has one channel, not 13", mode="mask")


def test_thumbnails_and_pyramid_levels_are_skipped():
    values = bands(1, "u2")
    level, reduced = values[0, ::2, ::2], {"subfiletype": 1}
    for data in (
        pages(values[0], (level, reduced)),
        pages((level, reduced), values[0]),
        pages((values[0], {"subifds": 1}), (level, reduced)),
    ):
        assert_decodes_to(data, values, mode="unchanged")


def test_pages_that_are_no_bands_are_refused():
    plane, rgb = bands(1)[0], np.array(PHOTO)
    for data in (
        pages(plane, plane[::2]),
        pages(plane, plane.astype("u2")),
        pages(rgb, rgb),
        pages(bands(13).transpose(1, 2, 0)),
    ):
        assert_refused(data, "pages are not the bands of one image", mode="unchanged")
    for options in ({}, {"imagej": True}):
        data = pages((bands(5), {"truncate": True}), **options)
        assert_refused(data, "planes share one page", mode="unchanged")
    assert_refused(pages((bands(16), {"volumetric": True, "tile": (16, 16, 16)})), "volume", mode="unchanged")
    assert_refused(pages((plane, {"subfiletype": 1})), "only thumbnails", mode="unchanged")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiffs_orientation_is_applied_in_every_mode_as_pil_does(orientation):
    """Otherwise a mask would not lie on its image."""
    tags, values = {"extratags": [(274, "H", 1, orientation)]}, bands(1)
    upright = by_pil(tiff(values, **tags)).numpy()[:1]
    for dtype, applies in itertools.product(("u1", "i2"), (False, True)):
        data = tiff(values.astype(dtype), **tags)
        assert_decodes_to(data, upright.astype(dtype), mode="unchanged", apply_exif_orientation=applies)


def test_opened_and_loaded_images_give_stored_values_or_an_error():
    for dtype in ("u1", "i1", "u2", "i2", "u4", "i4", "f4"):
        for loads in (False, True):
            assert_decodes_to(opened(tiff(bands(1, dtype)), loads), bands(1, dtype), mode="unchanged")
    for values, options in (
        (bands(1, "f4"), {"byteorder": ">", "compression": "zlib"}),
        (bands(1, bits=4), {"bitspersample": 4}),
        (bands(1), {"photometric": "miniswhite"}),
        (bands(3, "u2"), {"photometric": "rgb"}),
        (bands(5), {"photometric": "rgb", "extrasamples": ["unspecified"] * 2}),
    ):
        data = tiff(values, **options)
        assert_decodes_to(opened(data), values, mode="unchanged")
        assert_refused(opened(data, loads=True), "pass its path or its bytes", mode="unchanged")
    assert_refused(opened(tiff(bands(1, "i1")), loads=True), "range is unknown")
    stack = opened(pages(bands(5)), loads=True)
    assert_refused(stack, "several frames or pages", mode="unchanged")
    assert_decodes_to(stack.copy(), bands(5)[0], mode="mask")
    stack.seek(3)
    assert_decodes_to(stack, bands(5)[3], mode="mask")


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_large_files_and_lists_of_frames(dtype, tmp_path):
    values = random_values((13, 210, 200), dtype)
    (path := tmp_path / "tile.tif").write_bytes(tiff(values))
    assert_decodes_to(path, values, mode="unchanged")
    for decode in (Decode(key=0, mode="unchanged"), dalivision.Compose([Decode(key=0, mode="unchanged")])):
        np.testing.assert_array_equal(
            decode(([path, path], 7))[0].numpy(), np.stack([values] * 2), strict=True
        )
        with pytest.raises(OSError, match=r"torch\.int16, and the first frame"):
            decode(([path, tiff(values.astype("i2"))], 7))


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_a_truncated_file_is_refused(tmp_path):
    path = tmp_path / "cut.tif"
    for data in (
        tiff(bands(13)),
        tiff(bands(13), True, compression="lzw"),
        pages(bands(13)),
        pages(*bands(13)),
    ):
        for length in (6, 20, len(data) // 8, len(data) // 2, len(data) - 400):
            path.write_bytes(data[:length])
            assert_refused(path, r"cannot decode .*cut\.tif", mode="unchanged")


def test_the_limit_on_pixels_counts_bands(monkeypatch):
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", HEIGHT * WIDTH)
    assert_decodes_to(tiff(bands(4, "f4")), bands(4, "f4"), mode="unchanged")
    for data in (tiff(bands(5, "f4")), pages(bands(5)), tiff(bands(1, "f4"), tile=(64, 64))):
        assert_refused(data, "MAX_IMAGE_PIXELS", PIL.Image.DecompressionBombError, mode="unchanged")
