"""Hands a sample to user code as lazy images, and takes back what is left of them at a session's end."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torchvision import tv_tensors

from .._base.containers import contents_of, leaves_of, map_leaves, write_back
from .._base.errors import Declined
from .._io.encoded import FILE_ERRORS
from .._io.frames import Pixels
from .._ir.picture import PIL_IMAGE, Picture
from .._trace.sample import Sample
from . import pil, tensors
from .hooks import unhooked
from .session import Forced, Render, Session, outside_sessions
from .stacks import is_stack
from .state import STATE, LazyState, is_view

LAZY_TYPES = (pil.LazyPil, tensors.LazyTensor)
_TYPED_IMAGES = frozenset({tv_tensors.Image, tv_tensors.Video, tv_tensors.Mask})


def is_image(leaf: object) -> bool:
    """Returns whether a leaf is a pending or lazy image, or a tensor of three or more dims."""
    return isinstance(leaf, (Picture, *LAZY_TYPES)) or (isinstance(leaf, torch.Tensor) and leaf.ndim > 2)


def pictures_among(leaves: Iterable[Any]) -> Iterator[Picture]:
    """Yields the pending images among the leaves, including those inside lazy PIL images and tensors."""
    for leaf in leaves:
        if type(leaf) is Picture:
            yield leaf
        elif isinstance(leaf, LAZY_TYPES) and (state := vars(leaf).get(STATE)):
            yield from state.pending_pictures()


def holds_stack(value: Any) -> bool:
    """Returns whether the value holds a lazy tensor that spans several images or has permuted dims."""
    if isinstance(value, Pixels):
        return isinstance(value, tensors.LazyTensor) and is_stack(value)
    return any(isinstance(leaf, tensors.LazyTensor) and is_stack(leaf) for leaf in leaves_of(value))


def wrap(state: LazyState) -> Any:
    """Returns a new lazy PIL image or tensor for a state."""
    return pil.wrap(state) if state.kind is PIL_IMAGE else tensors.wrap(state)


def to_lazy(session: Session, leaf: Any) -> Any:
    """Wraps a pending image as a lazy PIL image or tensor for user code. Returns other leaves as they are.

    A picture without new steps gives the image that it was made from, and a window of a tensor gives a view.
    """
    if type(leaf) is not Picture:
        return leaf
    if leaf.alias:
        state, count = leaf.alias
        crops = leaf.steps[count:] if leaf.kind is not PIL_IMAGE else ()
        if crops or leaf.kind is not state.kind:
            return wrap(state.view(crops, leaf.kind))
        return wrap(state) if (image := state.image()) is None else image
    if leaf.unsupported_reason or (leaf.original is not None and is_view(leaf)):
        return session.materialize([leaf], is_forced=False)[0]
    return wrap(LazyState(session, leaf.copy()))


def with_lazy_images(session: Session, sample: Sample) -> Any:
    """Returns the sample in its containers, with its pending images wrapped as lazy ones for user code."""
    return sample.value([to_lazy(session, leaf) for leaf in sample.leaves])


def with_real_images(value: Any) -> Any:
    """Returns the value with its lazy images materialized."""
    return map_leaves(lambda leaf: _real(leaf) if isinstance(leaf, LAZY_TYPES) else leaf, value)


def materialize(session: Session, pictures: Sequence[Picture], is_forced: bool, render: Render) -> list[Any]:
    """Computes pending images and returns the real ones, preserving any aliasing with lazy images."""
    own = [picture for picture in pictures if not picture.alias]
    is_work = is_forced and not all(picture.unsupported_reason or is_view(picture) for picture in own)
    results = iter(session.materialize(own) if is_work else render(own))
    previous, session.render = session.render, session.render or render
    try:
        return [_real(to_lazy(session, x)) if x.alias else next(results) for x in pictures]
    finally:
        session.render = previous


class _Handover:
    """Replaces a sample's images with lazy ones for one call of user code."""

    def __init__(self, session: Session) -> None:
        self.session, self.has_lazy_image = session, False
        self.made: dict[int, tuple[Any, Any]] = {}  # by its id, an image of the caller's and its lazy alias
        self.copies: dict[int, Any] = {}  # as `map_leaves` fills it

    def lazy_value(self, sample: Sample) -> Any:
        """Returns the sample's value with lazy images. Only containers that hold an image are copied."""
        if sample.is_bare and type(sample.leaves[0]) is Picture:
            return self._lazy(sample.leaves[0])
        if not sample.is_open:
            return map_leaves(self._lazy, sample.value(), self.copies)
        value = sample.value([self._lazy(x) if type(x) is Picture else x for x in sample.leaves])
        return map_leaves(self._lazy, value, self.copies)

    def _lazy(self, leaf: Any) -> Any:
        """Returns a lazy stand-in for a supported image, one per input object, and any other leaf as is."""
        if type(leaf) is Picture and (leaf.alias or leaf.original is None or leaf.unsupported_reason):
            leaf = to_lazy(self.session, leaf)
        elif type(leaf) is Picture or _may_be_lazy(leaf):
            picture = leaf.copy() if type(leaf) is Picture else Picture(leaf, self.session.settings.device)
            if not picture.unsupported_reason:
                if (key := id(picture.original)) not in self.made:
                    self.made[key] = picture.original, wrap(LazyState(self.session, picture))
                leaf = self.made[key][1]
        self.has_lazy_image = self.has_lazy_image or isinstance(leaf, LAZY_TYPES)
        return leaf

    def run(self, function: Callable[[Any], Any], value: Any) -> Any:
        """Calls user code on the lazy value, and repeats its writes on the caller's containers and images."""
        copied = self.copies and [
            (new, contents_of(new), old)
            for old, new in self.copies.values()
            if new is not old and not isinstance(new, tuple)
        ]
        if copied:
            containers = {id(new): (new, old) for new, _, old in copied}
            images = {id(lazy): real for real, lazy in self.made.values()}

            def restore(item: Any) -> Any:
                return map_leaves(lambda leaf: images.get(id(leaf), leaf), item, dict(containers))

            try:
                result = self.session.run(function, value)
            finally:
                for new, before, old in copied:
                    write_back(new, before, old, restore)
            result = map_leaves(_same, result, containers)
        else:
            result = self.session.run(function, value)
        for _, image in self.made.values() if self.session.may_write else ():
            if isinstance(image, LAZY_TYPES) and not image._is_unmodified():
                _real(image)  # so that what was set on it reaches the caller's own
        return result


def call(
    session: Session,
    function: Callable[[Any], Any],
    sample: Sample,
    on_forced: Callable[[Forced], None] | None,
    render: Render | None,
    may_write: bool,
) -> bool:
    """Calls user code on the sample as lazy images, and makes its result the sample.

    Returns False, without calling it, if the sample has no image that could be lazy.
    """
    outer, count = (session.on_forced, session.render, session.may_write), len(session.forced)
    try:
        session.on_forced, session.render, session.may_write = on_forced, render, may_write
        if session.settings.device is not None and not holds_stack(sample.value()):
            sample.open()
        handover = _Handover(session)
        value = handover.lazy_value(sample)
        if not handover.has_lazy_image:
            return False
        sample.close_as(handover.run(function, value))
        if on_forced is not None and len(session.forced) > count:
            on_forced(session.forced[count])  # again, in case the code has caught the error of `strict`
    finally:
        session.on_forced, session.render, session.may_write = outer
    return True


def finish(session: Session, results: list[list[Any]]) -> None:
    """Ends laziness in place: results' lazy images become pending images for the batch, or real ones.

    An image that user code has kept is materialized in place, and so are results that alias each other.
    """
    places = [
        (leaves, index)
        for leaves in results
        for index, leaf in enumerate(leaves)
        if isinstance(leaf, LAZY_TYPES) or (type(leaf) is Picture and leaf.alias)
    ]
    for leaves, index in places:
        leaves[index] = _state_or_image(session, to_lazy(session, leaves[index]))
    states = [leaves[index] for leaves, index in places if isinstance(leaves[index], LazyState)]
    uses = collections.Counter([state.root for state in states]) if len(states) > 1 else {}
    kept = [image for image in session.live_images() if isinstance(image, LAZY_TYPES)]
    roots = [state.root for image in kept if (state := vars(image).get(STATE))]
    with contextlib.suppress(*FILE_ERRORS):  # a bad file raises later, where it can be skipped
        LazyState.materialize_together([*roots, *(root for root, count in uses.items() if count > 1)])
        for image in kept:
            make_real(image)
    for leaves, index in places:
        if isinstance(state := leaves[index], LazyState):
            image = state.image()
            if not state.is_materialized:
                leaves[index] = state.as_result()
            else:
                leaves[index] = (
                    state.materialize() if image is None or isinstance(image, LAZY_TYPES) else image
                )
        elif isinstance(state, LAZY_TYPES):
            leaves[index] = _real(state)


def abandon(session: Session) -> None:
    """Materializes the images that are still referenced after an error, since user code may have kept one."""
    session.on_forced = None
    with contextlib.suppress(Exception):  # the first error is the one to report
        finish(session, [])


def make_real(image: Any) -> None:
    """Materializes a lazy image, and gives the object itself the real class."""
    if isinstance(image, LAZY_TYPES) and (real := _real(image)) is not image and not real.requires_grad:
        tensors.turn_into(image, real)


def _state_or_image(session: Session, image: Any) -> Any:
    """Returns the state of a lazy image if that can stay pending, and else the image."""
    state = vars(image).get(STATE) if isinstance(image, LAZY_TYPES) else None
    if state is not None and state.session is session and image._is_unmodified():
        with contextlib.suppress(Declined):
            state.as_result()
            return state
    return image


def _same(leaf: Any) -> Any:
    """Returns its argument."""
    return leaf


def _may_be_lazy(leaf: Any) -> bool:
    """Returns whether a leaf is a real image that a lazy one could stand for."""
    if isinstance(leaf, LAZY_TYPES):
        return False
    if isinstance(leaf, PIL_IMAGE):  # a file that is still to be read may be told to decode in another way
        return not getattr(leaf, "tile", None)
    return type(leaf) in _TYPED_IMAGES or (type(leaf) is torch.Tensor and leaf.ndim > 2)


def _real(image: Any) -> Any:
    """Returns the real image behind a lazy one, with the attributes that were set on that."""
    if not isinstance(image, LAZY_TYPES):
        return image
    if state := vars(image).get(STATE):
        state.materialize(is_forced=False)
    real = image._materialize()
    if real is not image:
        vars(real).update({name: value for name, value in vars(image).items() if name != STATE})
    return real


class _WithRealParameters:
    """A proxy for a subclass of a stock transform, whose `get_params` or `make_params` gets real images."""

    def __init__(self, transform: Any, before_call: Callable[[Any], None]) -> None:
        self._transform, self._before_call = transform, before_call

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._transform, name)
        if name not in ("get_params", "make_params"):
            return value

        def draw(inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            first = [
                map_leaves(self._expose, each) for each in inputs[:1]
            ]  # no other argument holds an image
            return value(*first, *inputs[1:], **keywords)

        return lambda *inputs, **keywords: outside_sessions(draw, inputs, keywords)

    def _expose(self, leaf: Any) -> Any:
        """Returns the real image for a lazy one, which stays lazy, and any other leaf as it is."""
        if isinstance(leaf, LAZY_TYPES):
            state = vars(leaf).get(STATE)
            picture = state.described if type(state) is LazyState and state.base is None else None
            if picture is not None and picture.original is not None and is_view(picture):
                leaf = picture.original
            else:
                leaf = _real(leaf) if state is None else state.expose()
            self._before_call(leaf)
        return leaf


def with_real_images_for_parameters(transform: Any, before_call: Callable[[Any], None]) -> Callable[..., Any]:
    """Returns the stock `forward` of a subclass that draws its own parameters, bound for lazy images.

    The subclass's own method still gets real ones, each of which is first passed to `before_call`.
    """
    proxy, forward = _WithRealParameters(transform, before_call), unhooked(type(transform).forward)
    return lambda *inputs: forward(proxy, *inputs)
