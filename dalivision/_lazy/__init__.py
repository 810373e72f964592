"""Lazy images, on which user code runs unchanged.

A known call appends steps to an image. Any other materializes it, and so is right as well.
"""

from . import functionals, pil_hooks, stock  # noqa: F401  (they register their hooks)
