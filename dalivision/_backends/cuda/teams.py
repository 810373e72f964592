"""How a launch is shared out over a GPU's blocks. A team of blocks works on one frame at a time.

A team of one block runs whole programs, so that a batch of usual frames is one launch. Blocks cannot wait for
each other, so a larger team makes a launch for each pass. That is worth it only for large frames.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from ..._jit.compiler import as_function
from ..program.compiled.lowering import JOB
from ..program.launch import Launch
from .compiled.needs import NEEDS, measure
from .source import ALL_PASSES, CALL

MOST_SCRATCH = 2**29  # bytes for all teams together, unless one alone needs more
ALIGNMENT = 128
# In a job's measure of size: the least that is worth a block, and the least that is worth several.
_SIZE_PER_BLOCK, _LARGE_SIZE = 2**15, 2**21
# Jobs are launched with those of a like size, so that one large frame does not hold up all the small ones.
_CLASS_BOUNDS = _LARGE_SIZE * 4 ** np.arange(10)
COUNTER = np.zeros(len(_CLASS_BOUNDS) + 1, np.int32)  # of the jobs that have been taken, in each class
_SCRATCH = ("frame_size", "kept_size", "work_size")


class Sharing(NamedTuple):
    """How jobs are spread over a GPU: a CALL for each kernel launch, the jobs' order, and the scratch bytes.

    The CALLs hold offsets, to which the caller adds device addresses.
    """

    calls: np.ndarray
    order: np.ndarray
    scratch_size: int


def aligned(size: Any) -> Any:
    return (size + ALIGNMENT - 1) & -ALIGNMENT


def share_out(launch: Launch, blocks: int, team_size: int | None = None) -> Sharing:
    """Plans kernel launches for a GPU that runs `blocks` at once. `team_size` forces blocks per frame."""
    needs = np.zeros(launch.job_count, NEEDS)
    addresses = launch.programs_at, launch.address
    as_function(measure)(*addresses, len(needs), needs.ctypes.data)
    if needs["longest_stride"].max() >= 2**32:
        raise ValueError("on a GPU, rows and pixels must lie less than 4 GiB apart; call .contiguous() first")
    classes = _CLASS_BOUNDS.searchsorted(needs["size"], "right")
    order, calls, scratch_size = classes.argsort(kind="stable"), list[np.ndarray](), 0
    bounds = itertools.accumulate(np.bincount(classes).tolist(), initial=0)
    for number, (first, last) in enumerate(itertools.pairwise(bounds)):
        if first < last:
            own, size = _calls(needs[order[first:last]], blocks, team_size)
            own["jobs"] += first * JOB.itemsize
            own["counter"] = number * COUNTER.itemsize
            calls, scratch_size = [*calls, own], max(scratch_size, size)
    return Sharing(calls[0] if len(calls) == 1 else np.concatenate(calls), order, scratch_size)


def _calls(needs: np.ndarray, blocks: int, team_size: int | None) -> tuple[np.ndarray, int]:
    """Returns the CALLs for jobs of one size class, and the bytes of scratch memory that they take."""
    count, most = len(needs), needs.view(np.int64).reshape(len(needs), -1).max(axis=0).view(NEEDS)[0]
    frame, kept, work = sizes = [aligned(int(most[name])) for name in _SCRATCH]
    scratch_size, size = 2 * frame + kept + work, int(most["size"])
    teams = min(count, blocks // (team_size or 1), max(MOST_SCRATCH // max(scratch_size, 1), 1))
    team_size = team_size or (min(blocks // teams, size // _SIZE_PER_BLOCK) if size >= _LARGE_SIZE else 1)
    calls = np.array([(*[0] * 6, count, teams, team_size, ALL_PASSES, *sizes)], CALL)
    if team_size > 1:
        calls = calls.repeat(-(-count // teams) * most["passes"])
        turns, calls["pass"] = np.divmod(np.arange(len(calls)), most["passes"])
        calls["jobs"] = turns * teams * JOB.itemsize
        calls["job_count"] -= turns * teams
    return calls, teams * scratch_size
