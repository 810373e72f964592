"""Orders the segments of many pictures into waves, so that work which they share is done once."""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import cast

import torch

from .._io.encoded import Encoded
from .._ir.columns import ONE_SAMPLE
from .._ir.passes import fuse, is_divisible, split_leading_crop
from .._ir.picture import Picture
from .._ir.steps import Calculate, Convert, Normalize, Step, form_after
from .backend import Group
from .loading import is_long_clip

# How many times over the branches must compute a prefix before it pays to store its result.
_MIN_REPEATS = 1.5
_CONVERSIONS = (Convert, Normalize, Calculate)


def waves(
    groups: Sequence[Group],
    allocate: Callable[[Group], Group],
    split: Callable[[Picture], Picture] = lambda picture: picture,
    shares_decoding: bool = True,
) -> Iterator[list[Group]]:
    """Yields lists of single segments. The caller must write each list before it asks for the next.

    The first wave reads all the original sources, and each later one reads only outputs of the wave before.

    Args:
        allocate: returns a group with new outputs, for an intermediate result.
        split: returns a picture with any further segments that its backend needs.
        shares_decoding: whether the backend itself decodes a file once for all groups of a wave.
    """
    graph = _Graph(allocate, split, shares_decoding)
    wave = graph.add(groups)
    while wave:
        yield (wave := graph.share_prefixes(wave) if len(wave) > 1 else wave)
        wave = [reader for group in wave for reader in graph.readers.pop(id(group.outputs), ())]


class _Graph:
    """The groups that wait for intermediate results. `readers` is keyed by the id of those outputs."""

    def __init__(
        self, allocate: Callable[[Group], Group], split: Callable[[Picture], Picture], shares_decoding: bool
    ) -> None:
        self._allocate, self._split, self._shares_decoding = allocate, split, shares_decoding
        self.readers: dict[int, list[Group]] = {}

    def add(self, groups: Sequence[Group]) -> list[Group]:
        """Registers the groups that read an earlier segment, and returns the first segments of all."""
        first: list[Group] = []
        by_source: dict[Hashable, list[Group]] = {}
        for group in groups:
            if (picture := self._split(group.picture)) is not group.picture:
                group = group._replace(picture=picture)
            if type(earlier := picture.source) is Picture:
                by_source.setdefault((earlier, *_identify_samples(group)), []).append(group)
            else:
                first.append(group)
        if by_source:
            first += self.add([self._feed(readers) for readers in by_source.values()])
        return first

    def _feed(self, readers: Sequence[Group]) -> Group:
        """Returns a group that computes the readers' source into a new intermediate, which they wait for."""
        earlier = cast(Picture, readers[0].picture.source)
        group = self._allocate(readers[0]._replace(picture=earlier))
        sources = [each.unsqueeze(-3) for each in group.outputs] if earlier.is_mask else group.outputs
        self.readers[id(group.outputs)] = [reader._replace(sources=sources) for reader in readers]
        return group

    def share_prefixes(self, wave: Sequence[Group]) -> list[Group]:
        """Returns the wave with branches of one source replaced by their common prefix, where that pays."""
        result: list[Group] = []
        by_source: dict[Hashable, list[Group]] = defaultdict(list)
        for group in wave:
            if group.table is ONE_SAMPLE and type(group.sources) is list:
                picture = group.picture
                key = id(group.sources[0]), id(picture.selection), picture.device, picture.is_mask
                by_source[key].append(group)
            else:
                result.append(group)
        for branches in by_source.values():
            if len(branches) == 1 or is_long_clip(branches[0].sources[0]):  # whose memory must stay bounded
                result += branches
            elif type(branches[0].sources[0]) is Encoded and not self._shares_decoding:
                result.append(self._share(branches, 0))
            else:
                result += self._share_after(0, branches)
        return result

    def _share_after(self, known: int, branches: list[Group]) -> list[Group]:
        """Shares prefixes among branches whose first `known` steps are the same objects."""
        result: list[Group] = []
        by_step: dict[int, list[Group]] = defaultdict(list)
        for group in branches:
            steps = group.picture.steps
            (by_step[id(steps[known])] if known < len(steps) else result).append(group)
        for alike in by_step.values():
            if len(alike) == 1:
                result += alike
                continue
            pictures = [group.picture for group in alike]
            common = _common_prefix(pictures)
            if length := _length_to_share(common, pictures):
                result.append(self._share(alike, length))
            else:
                result += self._share_after(len(common), alike)
        return result

    def _share(self, branches: Sequence[Group], length: int) -> Group:
        """Returns a group for the branches' first `length` steps, and makes their other steps wait for it."""
        readers = []
        for group in branches:
            rest = group.picture.with_steps(group.picture.steps[:length])
            rest.start_segment()
            rest.extend(group.picture.steps[length:])
            readers.append(group._replace(picture=rest))
        return self._feed(readers)


def _identify_samples(group: Group) -> tuple[Hashable, ...]:
    """Returns a key that tells apart the uses of one picture, which a plan shares among all its batches."""
    sources = group.sources
    identities = sources.data_ptr() if isinstance(sources, torch.Tensor) else tuple(map(id, sources))
    return identities, group.table.registers.tobytes()


def _common_prefix(pictures: Sequence[Picture]) -> tuple[Step, ...]:
    """Returns the leading steps that are the same objects in all the pictures."""
    common = pictures[0].steps
    for picture in pictures:
        matches = [*map(operator.is_, common, picture.steps), False]
        common = common[: matches.index(False)]
    return common


def _length_to_share(common: Sequence[Step], pictures: Sequence[Picture]) -> int:
    """Returns how many of the common steps are worth computing once, or 0.

    A crop after a resize computes only its own window of that resize, so disjoint tiles repeat nothing.
    """
    while common and common[-1].is_pointwise and _is_cheap(common[-1]):
        common = common[:-1]  # repeating a conversion beats storing its wider result
    if all(map(_is_cheap, common)):
        return 0
    start, repeats = pictures[0].start, 0.0
    form = form_after(start, common)
    if not is_divisible(fuse(common, start, into_resize=True)):
        return len(common)
    for picture in pictures:
        window, _ = split_leading_crop(fuse(picture.steps[len(common) :], form, into_resize=True), form)
        repeats += window.height * window.width / (form.height * form.width)
        if repeats > _MIN_REPEATS:
            return len(common)
    return 0


def _is_cheap(step: Step) -> bool:
    return step.is_as_fast_as_a_copy or type(step) in _CONVERSIONS
