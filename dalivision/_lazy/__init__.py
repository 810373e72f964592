"""Lazy images, on which user code runs unchanged.

A known call appends steps to an image. Any other materializes it, and so is right as well.
"""

from . import forced, functionals, pil_calls, tensor_calls
from . import pil_hooks as pil_hooks  # these two register their hooks
from . import stock as stock

forced.CONDITIONS.update(
    {("PIL", each.name.rpartition(".")[2]): each.condition for each in pil_calls.KNOWN_CALLS}
    | {("torch", name): each.condition for each in tensor_calls.KNOWN_CALLS for name in each.names.split()}
    | {("torchvision", each.name): each.condition for each in functionals.KNOWN_CALLS}
)
