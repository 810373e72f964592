class UnsupportedTransform(Exception):
    """Raised under `strict=True` where torchvision would take over. It names the transform and the reason.

    Example:
        >>> t = dalivision.Compose([v2.Lambda(abs)], strict=True)
        >>> t(torch.zeros(3, 8, 8))  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        dalivision.UnsupportedTransform: Lambda(abs, ...) would run in torchvision: ...
    """

    __module__ = "dalivision"


class Declined(Exception):
    """A translation does not cover this case, so torchvision takes it over.

    Users read the reason. Where they could avoid the fallback, it goes on to say how, after a semicolon.
    """


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)
