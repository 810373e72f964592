"""Lazy images, on which users' own code runs unchanged.

A call that we know adds steps. Any other needs pixels, gets them, and so is right as well.
"""

from .calls import call_with_lazy_images, go_on, is_held_by, is_in_use
from .functionals import with_lazy_functionals
from .state import Call

__all__ = ["Call", "call_with_lazy_images", "go_on", "is_held_by", "is_in_use", "with_lazy_functionals"]
