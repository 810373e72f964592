"""The releases of timm's and open_clip's modules that our translators have been checked against.

We never import them. A translator mirrors their code, so it applies only to source that we know.
"""

import functools
import hashlib
import inspect
import sys

# The `digest_of` each source, for timm 1.0.8 to 1.0.32 and open_clip 2.32 to 4.3.
CHECKED = {
    "timm.data.transforms": "c2b65d35981b aa1a2677366a",
    "timm.data.auto_augment": (
        "ccf90e6f5f08 9a9759f5c71a 577613832dcf 9a734d99ab8d fd0a707c17e3 eb789a1f3b69 1352595992d5"
    ),
    "timm.data.random_erasing": "8d24c9abed73",
    "timm.data.naflex_transforms": "4180d0f54f99 ceeabcaaba7f",
    "open_clip.transform": "982f93e298a8 63c9c423071a 4defa60b9ce0 11c80cb26058",
}


@functools.cache
def is_checked(module: str) -> bool:
    """Returns whether the source of this imported module is that of a checked release."""
    try:
        return digest_of(inspect.getsource(sys.modules[module])) in CHECKED[module].split()
    except (KeyError, OSError):  # a frozen program has no sources
        return False


def digest_of(source: str) -> str:
    """Returns a short hash of source code. It ignores the last newline, which `inspect.getsource` may add."""
    return hashlib.sha256(f"{source.rstrip()}\n".encode()).hexdigest()[:12]
