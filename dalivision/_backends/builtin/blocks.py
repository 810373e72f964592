"""The steps of a batch that was traced once, as a flat list of blocks that each sample takes or skips."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._base.errors import NotStaged
from ..._ir.columns import both, negated, where
from ..._ir.forms import takes_any
from ..._ir.steps import Convert, Crop, Equalize, Flip, Form, Mix, Normalize, Step, Switch
from .graphs import nodes_of
from .ops.operator import Operator
from .stages import Chain, operators_of


class Guarded(NamedTuple):
    """Work for the samples whose flag is true."""

    flag: bool
    work: Chain | Equalize


def blocks_of(fused: Sequence[Step], form: Form) -> list[Guarded]:
    return list(_flatten(_with_each_samples_fusion(fused), form, True))


def _flatten(fused: Sequence[Step], form: Form, flag: bool) -> Iterator[Guarded]:
    chain: list[Operator] = []
    for item, before in operators_of(fused, form):
        assert not isinstance(item, Mix)
        if isinstance(item, Operator):
            chain.append(item)
            continue
        if flag is not True and before.channels != form.channels:
            raise NotStaged("it changes the channels of some samples only")
        if chain:
            yield Guarded(flag, tuple(chain))
            chain = []
        yield from [Guarded(flag, item)] if isinstance(item, Equalize) else _alternatives(item, before, flag)
    if chain:
        yield Guarded(flag, tuple(chain))


def _alternatives(switch: Switch, form: Form, flag: bool) -> Iterator[Guarded]:
    """A sample takes one branch, so blocks of the same operators at the same depth of each can be one."""
    branches = [list(_flatten(steps, form, both(flag, own))) for own, steps in switch.branches]
    for depth in range(max(map(len, branches))):
        alike: dict[object, list[Guarded]] = {}
        for block in (branch[depth] for branch in branches if depth < len(branch)):
            alike.setdefault(_likeness(block.work), []).append(block)
        yield from (functools.reduce(_merged, blocks) for blocks in alike.values())


def _likeness(work: Chain | Equalize) -> object:
    if isinstance(work, Equalize):
        return work
    return nodes_of(work), tuple(value.shape for each in work for value in each.drawn.values())


def _merged(first: Guarded, second: Guarded) -> Guarded:
    if isinstance(first.work, Equalize) or isinstance(second.work, Equalize):
        return Guarded(first.flag | second.flag, first.work)
    chain = []
    for one, other in zip(first.work, second.work, strict=True):
        drawn = {}
        for name, own in one.drawn.items():
            pairs = zip(own.values, other.drawn[name].values, strict=True)
            drawn[name] = own._replace(values=[where(second.flag, theirs, ours) for ours, theirs in pairs])
        chain.append(one._replace(drawn=drawn))
    return Guarded(first.flag | second.flag, tuple(chain))


def _with_each_samples_fusion(fused: Sequence[Step]) -> list[Step]:
    """Normalizes in the conversion for each sample that skips all between the two, as it would alone.

    DALI's operator for both together rounds once, so that changes the last bit.
    """
    steps = list(fused)
    if any(_converts(step) for step in steps if type(step) is Switch):
        raise NotStaged("it converts or normalizes some samples only")
    for last, normalize in enumerate(steps):
        if type(normalize) is not Normalize:
            continue
        first = last - 1
        while first >= 0 and isinstance(steps[first], Switch | Crop | Flip):
            first -= 1
        if first >= 0 and type(convert := steps[first]) is Convert and convert.normalize is None:
            is_apart = takes_any(steps[first + 1 : last], ignored=(Crop, Flip))  # fusion moves those away
            early = _only_if(negated(is_apart), normalize)
            steps[first] = Convert(convert.dtype, convert.factor, convert.divisor, early)
            steps[last] = _only_if(is_apart, normalize)
    return steps


def _converts(step: Step) -> bool:
    if type(step) is Switch:
        return any(_converts(each) for _, branch in step.branches for each in branch)
    return isinstance(step, Convert | Normalize)


def _only_if(flag: bool, normalize: Normalize) -> Normalize:
    return Normalize(
        tuple(where(flag, mean, 0.0) for mean in normalize.mean),
        tuple(where(flag, std, 1.0) for std in normalize.std),
    )
