"""The CPU's implementation of each kernel. Importing a module of this folder registers its own."""

import importlib
import pkgutil

import numpy as np

from ....._ir.steps import VARIANTS
from ..instructions import ENTRY, IMPLEMENTATIONS

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

_table, _loaded = np.zeros(len(VARIANTS), ENTRY), set[int]()
_TABLE_AT = _table.ctypes.data


def table_with(numbers: set[int]) -> int:
    """Loads these kernels, and returns the address of the interpreter's dispatch table."""
    for number in numbers - _loaded:
        kernel, variant = VARIANTS[number]
        address_of, *traits = IMPLEMENTATIONS[kernel]
        _table[number] = address_of(*variant), *traits
        _loaded.add(number)
    return _TABLE_AT
