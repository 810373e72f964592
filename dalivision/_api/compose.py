"""The public Compose."""

import sys
import traceback
from collections.abc import Iterable, Sequence
from typing import Any

import PIL.Image
import torch

from .. import _lazy as lazy
from .._base.options import Options, Settings, Transform, changed_options, check_flag, resolve, set_options
from .._driver.batch import draw
from .._explain.explain import Explanation, explain
from .._explain.preview import preview
from .._random.rng import Rng
from .._registry.patches import ENTRY_POINTS, patch_of
from .._registry.registry import translates
from .._trace.fallback import Fallback
from .._trace.sample import as_one_value
from .._trace.tracer import Tracer
from .pipeline import for_own_code, list_of, run_own_code, run_sample


class Compose(torch.nn.Module, Options):
    """Stands in for torchvision's `Compose`, v1 or v2: the same results for the same seed, sooner.

    Args:
        transforms: torchvision transforms, containers, `weights.transforms()` presets or any
            callables. The list is kept as `.transforms` and read afresh at each call. An existing
            Compose, such as timm's, stands for its list, without its options.
        device: where to run, and where the results live. None follows the input.
        num_threads: CPU threads. None follows `torch.get_num_threads()`.
        batch_size: the most samples in one DALI run. It never limits the input.
        operators: "builtin" uses DALI's own operators in place of our kernels.
        strict: raise `UnsupportedTransform` where torchvision would take over.
        lazy: give your own callables images whose pixels are computed only if they ask for them.
        memory_format: with `torch.channels_last`, images of four dims are written so, a batch's too.

    Example:
        >>> t = dalivision.Compose([v2.RandomResizedCrop(32), v2.ToDtype(torch.float32, scale=True)])
        >>> t(torch.zeros(3, 48, 64, dtype=torch.uint8)).shape
        torch.Size([3, 32, 32])
    """

    __module__ = "dalivision"  # pickles then hold no private name

    def __new__(cls, *args: Any, **kwargs: Any) -> "Compose":
        # v1's Compose is no module, so its subclasses may set attributes first, or never call `__init__`.
        self = super().__new__(cls)
        torch.nn.Module.__init__(self)
        return self

    def __init__(
        self,
        transforms: Sequence[Transform] | Transform,
        *,
        device: str | torch.device | None = None,
        num_threads: int | None = None,
        batch_size: int | None = None,
        operators: str = "auto",
        strict: bool = False,
        lazy: bool = False,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        self.transforms = list_of(transforms)
        set_options(self, device, num_threads, batch_size, operators, strict, lazy, memory_format)

    def _call_impl(self, *inputs: object, **keywords: Any) -> Any:
        """With `lazy`, a subclass's own `forward` is given lazy images, as any other callable is."""
        if type(self) is not Compose and inputs and not keywords and _wants_lazy_images(self):
            return run_own_code(self, super()._call_impl, *as_one_value(inputs))
        return super()._call_impl(*inputs, **keywords)

    @torch.compiler.disable
    def forward(self, *inputs: object, img: object = None, generator: torch.Generator | None = None) -> Any:
        """Transforms one sample with one draw, which all its frames, masks and boxes share.

        Args:
            img: v1's name for the one input.
            generator: what to draw from, in place of torch's global generator.

        Example:
            >>> t = dalivision.Compose([v2.RandomHorizontalFlip(p=1)])
            >>> t(torch.tensor([[[1.0, 2.0]]]), "label")
            (tensor([[[2., 1.]]]), 'label')
        """
        if img is not None and inputs:
            raise TypeError("Compose got its input twice: by position, and as img=")
        return run_sample(self, *as_one_value(inputs if img is None else (img,)), generator)

    @torch.compiler.disable
    def batch(
        self,
        samples: Iterable[object],
        *,
        collate: bool = True,
        generator: torch.Generator | None = None,
        unpack: bool = False,
    ) -> Any:
        """Transforms each sample with a draw of its own: `default_collate([t(s) for s in samples])`.

        Args:
            samples: a tensor of shape (N, ..., C, H, W), or a sequence of whatever `t` takes.
            collate: False returns the list of results, which may then differ in size.
            generator: what to draw from, in place of torch's global generator.
            unpack: pass each sample as `t(*sample)`, for transforms that take `(image, target)`.

        Example:
            >>> t = dalivision.Compose([v2.RandomResizedCrop(16)])
            >>> images, labels = t.batch([(torch.rand(3, 20, 30), 4), (torch.rand(3, 50, 40), 9)])
            >>> images.shape, labels
            (torch.Size([2, 3, 16, 16]), tensor([4, 9]))
        """
        check_flag("unpack", unpack)
        transforms, settings = recipe_of(self)
        drawn = draw(transforms, samples, settings, Rng(generator), unpack=unpack)
        return drawn.collated() if collate else drawn.each()

    def explain(self, *inputs: object) -> Explanation:
        """The plan for this input: what runs where, what is fused, and what falls back and why.

        It leaves the input and the random state alone. Print the result, or show it in Jupyter; its
        wording and layout may change between releases.

        Example:
            >>> t = dalivision.Compose([v2.Resize(40), v2.CenterCrop(32)])
            >>> "resize+crop" in str(t.explain(torch.rand(3, 48, 64)))
            True
        """
        return explain(*recipe_of(self), *as_one_value(inputs))

    def preview(self, *inputs: object, n: int = 8) -> PIL.Image.Image:
        """A contact sheet of the input and `n` draws, with Normalize undone and annotations drawn.

        It leaves the input and the random state alone. Its layout may change between releases.

        Example:
            >>> dalivision.Compose([v2.RandomRotation(30)]).preview(torch.rand(3, 48, 64), n=4).mode
            'RGB'
        """
        return preview(*recipe_of(self), *as_one_value(inputs), n)

    def extra_repr(self) -> str:
        lines = [f"    {transform}" for transform in self.transforms]
        if options := changed_options(self):
            lines.append("    " + ", ".join(f"{name}={value!r}" for name, value in options.items()))
        return "\n".join(lines)


def recipe_of(transform: Transform) -> tuple[Sequence[Transform], Settings]:
    """The list that a call of the transform comes to, and the settings that it runs with.

    That is a Compose's own list, unless a hook or a subclass's code would run too. Such a Compose is called
    like any other callable, and applies its options itself.
    """
    if not isinstance(transform, Compose):
        return [transform], resolve(Compose([transform]))
    if patch_of(transform, Compose) and not _is_being_called(transform):
        return [transform], for_own_code(resolve(transform))
    return transform.transforms, resolve(transform)


def _wants_lazy_images(compose: Compose) -> bool:
    return resolve(compose).lazy and bool(patch_of(compose, Compose)) and not lazy.is_in_use()


def _is_being_called(compose: Compose) -> bool:
    """A `forward` of its own that calls `self.batch` means the list, and not itself again."""
    return any(
        frame.f_code.co_name in ENTRY_POINTS
        and frame.f_code.co_argcount
        and frame.f_locals.get(frame.f_code.co_varnames[0]) is compose
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


@translates(Compose, needs_picture=False)
def _nested(t: Compose, s: Tracer) -> None:
    if not changed_options(t) or s.runs_as(resolve(t)):
        s.trace(t.transforms)
    elif s.is_tracking and s.can_take_on(resolve(t)):  # calling it would lose the trail
        s.trace_with(t.transforms, resolve(t))
    else:
        reason = "it is a Compose with options of its own; as a part of the outer list, it would be fused"
        s.fall_back_transform(Fallback(reason, by_design=True))
