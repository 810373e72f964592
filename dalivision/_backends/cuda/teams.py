"""How a launch is shared out over a GPU's blocks. A team of blocks works on one frame at a time."""

from typing import Any, NamedTuple

import numpy as np

from ..._jit.compiler import as_function
from ..program.launch import JOB, Launch
from .native.needs import NEEDS, measure
from .source import ALL_PASSES, CALL

MOST_SCRATCH = 2**29  # bytes for all teams together, unless one alone needs more
ALIGNMENT = 128
# In a program's measure of size: the least that is worth a block, and what counts as a large frame.
_SIZE_PER_BLOCK, _LARGE_SIZE = 2**15, 2**21
_LARGE_TEAM = 16


class Teams(NamedTuple):
    """A team of one block runs whole programs, so that a batch is one launch. Blocks cannot wait for each
    other, so a larger team makes one launch for each pass."""

    teams: int
    blocks: int
    frame_size: int
    kept_size: int
    work_size: int
    passes: int

    @property
    def scratch_size(self) -> int:
        return self.teams * (2 * self.frame_size + self.kept_size + self.work_size)

    def calls(self, jobs: int) -> np.ndarray:
        """A CALL for each launch. The caller adds the addresses."""
        first = (*[0] * 6, jobs, self.teams, self.blocks, ALL_PASSES, *self[2:5])
        if self.blocks == 1:
            return np.array([first], CALL)
        calls = np.array([first], CALL).repeat(-(-jobs // self.teams) * self.passes)
        turns, calls["pass"] = np.divmod(np.arange(len(calls)), self.passes)
        calls["jobs"] = turns * self.teams * JOB.itemsize
        calls["job_count"] -= turns * self.teams
        return calls


def aligned(size: Any) -> Any:
    return (size + ALIGNMENT - 1) & -ALIGNMENT


def team_size(size: int, teams: int, blocks: int) -> int:
    """Launches cost time too, so frames are shared only if they are large or very few."""
    most = min(blocks // teams, size // _SIZE_PER_BLOCK)
    return most if most >= (2 if size >= _LARGE_SIZE else _LARGE_TEAM) else 1


def teams_for(launch: Launch, blocks: int) -> Teams:
    """`blocks` is how many the GPU runs at once."""
    needs, jobs = np.zeros((), NEEDS), launch.job_count
    as_function(measure)(
        launch.programs.buffer_info()[0], launch.jobs.buffer_info()[0], jobs, needs.ctypes.data
    )
    *sizes, passes, longest_stride = needs.item()
    if longest_stride >= 2**32:
        raise ValueError(
            "on a GPU, an image's rows and pixels must lie less than 4 GiB apart; call .contiguous()"
        )
    alone = Teams._make((1, 1, *map(aligned, sizes), passes))
    teams = min(jobs, blocks, max(MOST_SCRATCH // max(alone.scratch_size, 1), 1))
    return alone._replace(teams=teams, blocks=team_size(launch.size // jobs, teams, blocks))
