"""The transforms that open a sample's file."""

from .._base import availability
from .._io.decode import Decode
from .._io.video.decode import DecodeVideo
from .._registry.registry import translates
from .._trace.fallback import Fallback
from .._trace.tracer import Tracer


@translates(Decode, DecodeVideo, needs_picture=False, opens_sample=False)
def _decode(t: Decode | DecodeVideo, s: Tracer) -> None:
    """Traces `Decode` or `DecodeVideo` as a pending decode of the file, or falls back without DALI."""
    if availability.UNAVAILABLE_REASON is not None:
        s.fall_back_transform(Fallback(availability.UNAVAILABLE_REASON))
    else:
        s.open_file(t)
