"""The public Compose."""

import contextvars
import functools
from collections.abc import Callable, Iterable
from typing import Any

import PIL.Image
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from .._base.about import PublicModule
from .._base.options import changed_options, check_flag, marking, resolve
from .._driver.request import Request, Select, expand, running_compose
from .._driver.run import run
from .._explain.explain import Explanation, explain
from .._explain.preview import preview
from .._lazy.session import current_session
from .._registry.patches import patch_of
from .._registry.registry import translates
from .._trace.fallback import Fallback
from .._trace.sample import sample_of
from .._trace.tracer import Tracer
from .transform_list import TransformList, call_list

# The Compose that an outer one is calling as a member of its list.
_nested_compose: contextvars.ContextVar[object] = contextvars.ContextVar("nested_compose", default=None)


class Compose(TransformList, v2.Compose, v1.Compose):
    """Replaces torchvision's `Compose`, v1 or v2, and gives the same results for the same seed.

    Args:
        transforms: torchvision transforms, containers, `weights.transforms()` presets or any callables. The
            list is kept as `.transforms` and read at each call, so edits take effect. Another Compose, such
            as timm's, stands for its list. One of ours also supplies the options left at defaults here.
        device: "cpu", "cuda", "cuda:1", "gpu" or a `torch.device`. Images, masks, boxes, key points and the
            label tensors beside boxes come back on it; PIL results stay on the host. None follows the input.
        num_threads: CPU threads. None means `torch.get_num_threads()`, or 1 in a DataLoader worker.
            Elsewhere, if torch has one thread, as under `torchrun`, it means the rank's share of the cores.
        batch_size: the most samples or chunks in one DALI run. It never limits the input.
        operators: "builtin" uses DALI's own operators in place of our kernels. They are slower, and have
            looser error bounds.
        strict: raise `UnsupportedTransform` where a transform would fall back to torchvision.
        lazy: give your own callables lazy images, so that their calls are fused with the other transforms.
        memory_format: with `torch.channels_last`, each 4-D image result is written in that format, and so is
            a collated batch. Masks keep theirs.
        decoder: on a GPU, "exact" decodes files on the CPU, to the same bits as on any device. "nvjpeg"
            decodes JPEGs on the GPU, whose pixels differ slightly.

    Example:
        >>> t = dalivision.Compose([v2.RandomResizedCrop(32), v2.ToDtype(torch.float32, scale=True)])
        >>> t(torch.zeros(3, 48, 64, dtype=torch.uint8)).shape
        torch.Size([3, 32, 32])
    """

    __module__ = PublicModule(__name__)

    def __new__(cls, *args: Any, **kwargs: Any) -> "Compose":
        # v1's Compose is no module, so its subclasses may set attributes first, or never call `__init__`.
        self = super().__new__(cls)
        torch.nn.Module.__init__(self)
        return self

    functools.update_wrapper(__new__, TransformList.__init__, (), ())  # for `inspect.signature`

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for name in ("__call__", "forward"):
            method = getattr(cls, name)
            if method is not getattr(Compose, name) and hasattr(method, "__code__"):
                setattr(cls, name, _as_user_code(method))

    def _call_impl(self, *inputs: object, **keywords: Any) -> Any:
        """Calls the module as torch does, but treats any hooks or instance `forward` as user code."""
        has_own_code = self._forward_hooks or self._forward_pre_hooks or "forward" in vars(self)
        call = torch.nn.Module._call_impl
        return (_as_user_code(call) if has_own_code else call)(self, *inputs, **keywords)

    def _is_unpatched(self) -> bool:
        """Returns whether a call would run nothing but its list: no hook, and no method of a subclass."""
        return not patch_of(self, Compose)

    @torch.compiler.disable
    def forward(self, *inputs: object, img: object = None, generator: torch.Generator | None = None) -> Any:
        """Transforms one sample with one draw of parameters, which its frames, masks and boxes share.

        Args:
            img: v1's name for the one input.
            generator: a CPU generator to draw from, in place of torch's global one.

        Example:
            >>> t = dalivision.Compose([v2.RandomHorizontalFlip(p=1)])
            >>> t(torch.tensor([[[1.0, 2.0]]]), "label")
            (tensor([[[2., 1.]]]), 'label')
        """
        if img is not None and inputs:
            raise TypeError("Compose got its input twice: by position, and as img=")
        inputs = inputs if img is None else (img,)
        return call_list(self, self.transforms, inputs, generator, _nested_compose.get() is self)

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
            samples: a tensor of shape (N, ..., C, H, W), or a sequence of whatever `t` takes, of any sizes.
            collate: False returns the list of results, which may then differ in size.
            generator: a CPU generator to draw from, in place of torch's global one.
            unpack: pass each sample as `t(*sample)`, for transforms that take `(image, target)`.

        Example:
            >>> t = dalivision.Compose([v2.RandomResizedCrop(16)])
            >>> images, labels = t.batch([(torch.rand(3, 20, 30), 4), (torch.rand(3, 50, 40), 9)])
            >>> images.shape, labels
            (torch.Size([2, 3, 16, 16]), tensor([4, 9]))
        """
        select = Select.EACH_ITEM if check_flag("unpack", unpack) else None
        return run(Request(*expand(self), samples, "batch" if collate else "list", generator, select))

    def explain(self, *inputs: object) -> Explanation:
        """Reports how this input would be transformed: what runs where, what is fused, and what falls back.

        It leaves the input and the RNG alone. Print the result, or show it in Jupyter; its wording and layout
        may change between releases.

        Example:
            >>> t = dalivision.Compose([v2.Resize(40), v2.CenterCrop(32)])
            >>> "resize+crop" in str(t.explain(torch.rand(3, 48, 64)))
            True
        """
        return explain(*expand(self), sample_of(inputs))

    def preview(self, *inputs: object, n: int = 8) -> PIL.Image.Image:
        """Returns a contact sheet of the input and `n` random results, with their annotations drawn.

        It undoes Normalize, and leaves the input and the RNG alone. Its layout may change between releases.

        Example:
            >>> dalivision.Compose([v2.RandomRotation(30)]).preview(torch.rand(3, 48, 64), n=4).mode
            'RGB'
        """
        return preview(*expand(self), sample_of(inputs), n)

    def extra_repr(self) -> str:
        lines = [f"    {transform}" for transform in self.transforms]
        if options := changed_options(self):
            lines.append("    " + ", ".join(f"{name}={value!r}" for name, value in options.items()))
        return "\n".join(lines)


def _as_user_code(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a subclass's `forward` or `__call__`.

    With `lazy`, it gets lazy images as any other callable does. Inside it, `self.batch` runs the list.
    """
    marked = marking(running_compose, method)

    @functools.wraps(method)
    def wrapper(self: Compose, /, *inputs: Any, **keywords: Any) -> Any:
        is_outermost = running_compose.get() is not self and current_session() is None
        if is_outermost and (inputs or keywords) and (settings := resolve(self)).lazy:

            def code(*values: Any) -> Any:
                named = dict(zip(keywords, values[len(inputs) :], strict=True))
                return marked(self, *values[: len(inputs)], **named)

            sample, settings = (
                sample_of((*inputs, *keywords.values())),
                settings._replace(device=None, strict=False),
            )
            return torch.compiler.disable(run)(Request([code], settings, [sample]))
        return marked(self, *inputs, **keywords)

    return wrapper


@translates(Compose, needs_picture=False, opens_sample=False)
def _nested(t: Compose, s: Tracer) -> None:
    """Traces a nested Compose inline if its options allow, and otherwise calls it as a fallback."""
    if not changed_options(t) or s.runs_as(resolve(t)):
        s.trace(t.transforms)
    elif s.is_tracking and s.can_trace_with(resolve(t)):  # calling it would lose the trail
        s.trace_with(t.transforms, resolve(t))
    else:
        reason = "it is a Compose with options of its own; as a part of the outer list, it would be fused"
        marking(_nested_compose, lambda _: s.fall_back_transform(Fallback(reason, by_design=True)))(t)
