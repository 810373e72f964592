"""Makes `dalivision.transforms`, and every module below it, stand in for torchvision's."""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from torchvision import transforms as v1
from torchvision.transforms import v2

from .compose import Compose

_OURS = "dalivision.transforms"
_WITH_COMPOSE = (v1.Compose.__module__, v2.Compose.__module__)


def mirror(name: str) -> None:
    """Fills our module `name` with the contents of its torchvision twin, but with our own Compose."""
    original, ours = importlib.import_module(_original_name(name)), vars(sys.modules[name])

    def look_up(attribute: str) -> object:
        if attribute.startswith("__") and attribute != "__all__":
            raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
        value = getattr(original, attribute)
        is_submodule = isinstance(value, ModuleType) and value.__name__ == f"{original.__name__}.{attribute}"
        return importlib.import_module(f"{name}.{attribute}") if is_submodule else value

    ours.update(Compose=Compose, __getattr__=look_up)
    ours.setdefault("__path__", [])  # so that Python asks `_Importer` for its submodules
    ours.update({each: look_up(each) for each in list(vars(original)) if each[0] != "_" and each not in ours})


def _original_name(name: str) -> str:
    """Returns the `torchvision.transforms` module name for a `dalivision.transforms` one."""
    return v1.__name__ + name.removeprefix(_OURS)


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """A module that defines a Compose is mirrored. Any other is torchvision's own."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        """Returns a spec for a submodule of `dalivision.transforms` that torchvision has too, or None."""
        is_below = name.startswith(f"{_OURS}.") and name != f"{_OURS}.v2"  # that one has a file
        return ModuleSpec(name, self) if is_below and importlib.util.find_spec(_original_name(name)) else None

    def exec_module(self, module: ModuleType) -> None:
        """Aliases the module to torchvision's, or copies it with our Compose if it defines a Compose."""
        if _original_name(module.__name__) in _WITH_COMPOSE:
            mirror(module.__name__)
        else:
            sys.modules[module.__name__] = importlib.import_module(_original_name(module.__name__))


sys.meta_path.insert(0, _Importer())
