"""The public exception, the two private ones that trigger fallbacks, and a warning helper."""

import warnings
import weakref

from .about import PublicModule

_warned: "weakref.WeakKeyDictionary[object, set[str]]" = weakref.WeakKeyDictionary()


def warn_once(owner: object, message: str) -> None:
    """Issues a warning, unless the same one has been issued for `owner`, a transform or a loader."""
    if owner is not None and message not in (given := _warned.setdefault(owner, set())):
        given.add(message)
        warnings.warn(message, stacklevel=2)


class UnsupportedTransform(Exception):
    """Raised under `strict=True` where torchvision would take over, and by a `Track` that has no true matrix.

    It names the transform and the reason.

    Example:
        >>> t = dalivision.Compose([v2.Lambda(abs)], strict=True)
        >>> t(torch.zeros(3, 8, 8))  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        dalivision.UnsupportedTransform: Lambda(abs, ...) would run in torchvision: ...
    """

    __module__ = PublicModule(__name__)


class Declined(Exception):
    """Raised by an op for a case that it does not cover, which then falls back to torchvision.

    Users read the reason. After a semicolon it may give advice, but only such as keeps the result.
    """


class NotPlannable(Exception):
    """Raised when a batch cannot share one trace, so that each sample is traced in turn. Users read why."""
