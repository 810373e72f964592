"""The vocabulary that transforms are translated into: small records that say what to compute, never where.

Each step stands beside the kernels that it is encoded as, and beside their records of arguments.
"""

from .arithmetic import *  # noqa: F403
from .base import *  # noqa: F403
from .branches import *  # noqa: F403
from .color import *  # noqa: F403
from .convert import *  # noqa: F403
from .filters import *  # noqa: F403
from .layout import *  # noqa: F403
from .resize import *  # noqa: F403
from .warps import *  # noqa: F403
