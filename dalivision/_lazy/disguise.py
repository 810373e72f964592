"""The classes of lazy images, each of which passes for the real class that it stands for."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from torchvision.tv_tensors import TVTensor

from .._base.versions import KERNEL_REGISTRY

# Given a functional and the kernel that the real class has for it, one for the lazy class, if there is one.
KernelMaker = Callable[[Callable[..., Any], Callable[..., Any]], Callable[..., Any] | None]
kernel_makers: list[KernelMaker] = []


@functools.cache
def lazy_class(mixin: type, real: type) -> type:
    """A `fill` or `dtype` dict looks up `type(x)`, so the class is equal to the real one.

    v2 looks for a kernel along `__mro__`, where it then needs a key of our own to find first.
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

    for functional, kernels in KERNEL_REGISTRY.items():
        if kernel := next((kernels[base] for base in searched if base in kernels), None):
            for make in kernel_makers:
                if own := make(functional, kernel):
                    kernels[key] = own
    return Disguise(real.__name__, (mixin, real), {"_real_class": real})
