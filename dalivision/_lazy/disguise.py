"""Creates the classes of lazy images, which pass type checks as the real classes do."""

import copyreg
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

from torchvision.tv_tensors import TVTensor

from .._base.versions import KERNEL_REGISTRY

# Takes a functional and the real class's kernel for it, and returns the lazy class's kernel or None.
KernelMaker = Callable[[Callable[..., Any], Callable[..., Any]], Callable[..., Any] | None]
kernel_makers: list[KernelMaker] = []


@functools.cache
def lazy_class(mixin: type, real: type) -> type:
    """Returns a subclass of `mixin` and `real` that compares equal to `real`, and pickles as it.

    It must be equal since a `fill` or `dtype` dict looks up `type(x)`. v2 searches `__mro__` for a kernel, so
    that starts with a key of our own, under which the lazy kernels are registered.
    """
    key, mro = type(f"Lazy{real.__name__}", (), {}), real.__mro__
    searched = list(itertools.takewhile(lambda base: base is not TVTensor, mro))  # as far as v2 looks

    class Disguise(type(real)):  # type: ignore[misc]
        __mro__ = property(lambda cls: (key, *mro))

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is real

        def __hash__(cls) -> int:
            return hash(real)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

        def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
            return real(*arguments, **keywords)

    copyreg.pickle(Disguise, lambda cls: (operator.getitem, ((real,), 0)))
    for functional, kernels in KERNEL_REGISTRY.items():
        if kernel := next((kernels[base] for base in searched if base in kernels), None):
            for make in kernel_makers:
                if own := make(functional, kernel):
                    kernels[key] = own
    return Disguise(real.__name__, (mixin, real), {"_real_class": real})
