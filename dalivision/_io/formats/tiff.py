"""TIFF files. PIL reads the few layouts that it gets right, and tifffile all others."""

from typing import IO, Any, NamedTuple

import numpy as np
from PIL import TiffImagePlugin
from PIL.ExifTags import Base as Tag

from .raster import Raster, check_size, conversion_error, import_extra, scaled_to_bytes, unknown_range_error

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MIN_IS_WHITE, _GREY, _RGB, _PALETTE, _CMYK, _YCBCR, _LAB = 0, 1, 2, 3, 5, 6, 8  # photometric interpretations
_PREMULTIPLIED, _ALPHA = 1, 2  # extra samples
_UNSIGNED, _SIGNED = 1, 2  # sample formats
_UNCOMPRESSED, _PACKBITS, _FAX, _LZW_AND_DEFLATE, _JPEG = 1, 32773, (2, 3, 4), (5, 8, 32946), (6, 7)
_COMMON_COMPRESSIONS = (_UNCOMPRESSED, _PACKBITS, *_FAX, *_LZW_AND_DEFLATE, *_JPEG)
_PIL_COMPRESSIONS = TiffImagePlugin.COMPRESSION_INFO.keys() - {50001}  # its wheels' libtiff lacks WebP
_IMAGE_DEPTH, _STK_PLANES = 32997, 33629  # the tags of volumes and of MetaMorph's stacks
# The photometric interpretation, bits, samples and extra samples for which PIL gives the stored values.
_PLAIN = {
    *((_GREY, bits, 1, ()) for bits in (1, 8, 16)),
    *((_PALETTE, bits, 1, ()) for bits in (1, 2, 4, 8)),
    (_GREY, 8, 2, (_ALPHA,)),
    (_RGB, 8, 3, ()),
    (_RGB, 8, 4, ()),
    (_RGB, 8, 4, (_ALPHA,)),
    (_CMYK, 8, 4, ()),
}


class _Layout(NamedTuple):
    """How a page stores its pixels."""

    photometric: int
    bits: int
    samples: int
    extra_samples: tuple[int, ...]
    sample_format: int
    compression: int
    is_planar: bool

    @classmethod
    def from_tags(cls, tags: Any) -> "_Layout":
        photometric = tags.get(Tag.PhotometricInterpretation, _MIN_IS_WHITE)
        compression = tags.get(Tag.Compression, _UNCOMPRESSED)
        return cls(
            _RGB if photometric == _YCBCR and compression in _JPEG else photometric,  # the codec converts it
            max(tags.get(Tag.BitsPerSample, (1,))),
            tags.get(Tag.SamplesPerPixel, 1),
            tags.get(Tag.ExtraSamples, ()),
            max(tags.get(Tag.SampleFormat, (_UNSIGNED,))),
            compression,
            tags.get(Tag.PlanarConfiguration, 1) != 1,
        )

    def check_convertible(self) -> None:
        """Raises if the page has no right conversion to 8-bit RGB or grey."""
        if self.sample_format != _UNSIGNED or self.bits > 16:
            kind = {_UNSIGNED: "integers", _SIGNED: "signed integers"}.get(self.sample_format, "floats")
            raise unknown_range_error(f"{self.bits}-bit {kind}")
        if self.photometric in (_MIN_IS_WHITE, _GREY) and self.samples > 2:
            raise conversion_error(f"it has {self.samples} bands, and does not say which are colours")

    @property
    def pil_converts(self) -> bool:
        """Whether PIL's conversion to RGB is right, given that 16-bit grey is scaled afterwards."""
        if self.compression not in _PIL_COMPRESSIONS or self.bits not in (1, 2, 4, 8, 16):
            return False
        if self.photometric in (_MIN_IS_WHITE, _GREY):
            is_plain = self.photometric == _GREY and not self.is_planar
            return (self.samples == 1 and (self.bits <= 8 or is_plain)) or (is_plain and self[:4] in _PLAIN)
        if self.is_planar and self.bits == 16 and self.compression == _UNCOMPRESSED:
            return False  # PIL takes these planes for bytes
        return self.photometric != _RGB or self.samples == 3 or (self.samples == 4 and not self.is_planar)


def open_raster(file: IO[bytes], keeps_values: bool) -> Raster | None:
    """Returns a raster of the file's stored values, or else of 8-bit RGB or grey. None leaves it to PIL."""
    header = file.read(16)
    if not header.startswith(b"MM\0+"):  # PIL cannot parse a big-endian BigTIFF
        tags = TiffImagePlugin.ImageFileDirectory_v2(header if header[2:3] == b"+" else header[:8])
        file.seek(tags.next)
        tags.load(file)
        if Tag.ImageWidth not in tags:
            raise ValueError("its first TIFF directory is missing or damaged")
        layout = _Layout.from_tags(tags)
        if not keeps_values:
            layout.check_convertible()
        if _pil_decompresses(tags) and (_is_plain(tags, layout) if keeps_values else layout.pil_converts):
            return None
    file.seek(0)
    # An OME-TIFF's metadata would have tifffile open other files.
    tiff = import_extra("tifffile").TiffFile(file, name="image.tif", is_ome=False)
    return _stacked(tiff, _full_size_pages(tiff)) if keeps_values else _converted(tiff)


def loaded_dtype(image: Any, keeps_values: bool) -> str | None:
    """Returns the stored dtype of a page that PIL has opened, if PIL uses another.

    Raises if PIL's values are wrong beyond such a cast.
    """
    layout = _Layout.from_tags(image.tag_v2)
    if keeps_values:
        is_wide = image.mode in ("I", "F")
        is_swapped = is_wide and image.tag_v2.prefix == b"MM" and layout.compression != _UNCOMPRESSED
        has_depth = layout.bits == 8 or image.mode[0] in "1PIF"
        is_recoded = (
            layout.photometric in (_MIN_IS_WHITE, _YCBCR, _LAB) or _PREMULTIPLIED in layout.extra_samples
        )
        is_right = has_depth and layout.samples <= len(image.getbands()) and not (is_swapped or is_recoded)
    else:
        layout.check_convertible()
        is_right = layout.pil_converts
    if not is_right:
        raise ValueError(
            "PIL does not read this TIFF's values as they are stored; pass its path or its bytes"
        )
    casts = {(_SIGNED, 8): "int8", (_SIGNED, 16): "int16", (_UNSIGNED, 32): "uint32"}
    return casts.get((layout.sample_format, layout.bits))


def _pil_decompresses(tags: Any) -> bool:
    """Returns False if PIL would ignore the page's predictor, or misread strips that a sparse file omits."""
    sizes = tags.get(Tag.TileByteCounts) or tags.get(Tag.StripByteCounts) or ()
    compression = tags.get(Tag.Compression, _UNCOMPRESSED)
    ignores_predictor = tags.get(Tag.Predictor, 1) != 1 and compression in (_UNCOMPRESSED, _PACKBITS)
    return not ignores_predictor and (len(sizes) == 1 or all(sizes))


def _is_plain(tags: Any, layout: _Layout) -> bool:
    """Returns whether the file has one image, and PIL gives its stored values."""
    description = str(tags.get(Tag.ImageDescription, ""))
    hides_planes = _STK_PLANES in tags or "\nimages=" in description or '"truncated"' in description
    is_thumbnail = tags.get(Tag.NewSubfileType, 0) & 1
    return (
        layout[:4] in _PLAIN
        and layout.sample_format == _UNSIGNED
        and layout.compression in _COMMON_COMPRESSIONS
        and not (layout.is_planar and layout[:3] != (_RGB, 8, 3))
        and not (tags.next or hides_planes or is_thumbnail or tags.get(_IMAGE_DEPTH, 1) != 1)
    )


def _full_size_pages(tiff: Any) -> list[Any]:
    """Returns the pages but for thumbnails, pyramid levels and masks. Raises unless they form one image."""
    pages = [page for page in tiff.pages if not (page.is_reduced or page.is_mask)]
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    if any(tiff.filehandle.read(tiff.tiff.offsetsize)):  # tifffile only logs this
        raise ValueError("it is truncated or damaged: some of its pages are missing")
    if not pages:
        raise ValueError("its pages are only thumbnails, as those of a camera's raw file are")
    first = pages[0]
    if len(pages) == 1 and (tiff.is_imagej or tiff.is_shaped or tiff.is_stk):
        if tiff.series[0].size > first.size:
            raise ValueError("it is a stack whose planes share one page; read it with tifffile")
    # tifffile saves an (H, W, C) array as H pages of (W, C), which must not pass for H bands.
    elif len(pages) > 1 and not (
        first.ndim == 2
        and len(pages) < min(first.shape)
        and all((page.shape, page.dtype) == (first.shape, first.dtype) for page in pages)
    ):
        raise ValueError(
            f"its {len(pages)} pages are not the bands of one image: those have one channel each, the same "
            "size and dtype, and are fewer than their rows and columns. Read it with tifffile"
        )
    return pages


def _stacked(tiff: Any, pages: list[Any]) -> Raster:
    """Returns a raster whose channels are the samples of one page, or the pages."""
    first = pages[0]
    planes, depth, height, width, samples = first.shaped
    channels = len(pages) * planes * samples
    if depth > 1:
        raise ValueError(f"it is a volume of {depth} slices; read it with tifffile")
    if first.dtype is None or not channels * height * width:
        raise ValueError("it has no pixels, or its samples are of an unsupported type")
    check_size(channels, height, width)
    check_size(samples, first.tilelength, first.tilewidth)
    for page in pages:
        _check_segments(page, tiff.filehandle.size)

    def read() -> np.ndarray:
        array = np.empty((len(pages), *first.shaped), first.dtype)
        for page, out in zip(pages, array, strict=True):
            page.asarray(out=out, maxworkers=1)  # files are decoded in parallel already
        if samples > 1:
            return array.reshape(height, width, samples)
        return array.reshape(channels, height, width).transpose(1, 2, 0)

    orientation = int(first.tags.valueof(Tag.Orientation, 1))
    return Raster(read, (channels, height, width), first.dtype, "tifffile", orientation)


def _check_segments(page: Any, file_size: int) -> None:
    """Raises if some of the page's strips or tiles are missing, which tifffile would fill with zeros."""
    ends = [offset + size for offset, size in zip(page.dataoffsets, page.databytecounts, strict=False)]
    if len(ends) < np.prod(page.chunked) or max(ends) > file_size:
        raise ValueError("it is truncated or damaged: some of its pixels are missing")


def _converted(tiff: Any) -> Raster:
    """Returns a raster of the first page as 8-bit RGB or grey."""
    page = tiff.pages[0]
    raster = _stacked(tiff, [page])
    photometric = _RGB if page.photometric == _YCBCR and page.compression in _JPEG else page.photometric
    bits = page.bitspersample
    _Layout(photometric, bits, page.samplesperpixel, (), page.sampleformat, 0, False).check_convertible()
    if photometric not in (_MIN_IS_WHITE, _GREY, _RGB):
        raise conversion_error("PIL cannot read this TIFF, and it is neither RGB nor grey")
    return scaled_to_bytes(raster, bits, 3 if photometric == _RGB else 1, photometric == _MIN_IS_WHITE)
