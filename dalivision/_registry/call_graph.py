"""Finds the methods, functionals and kernels that a library's transform can call, and any that is patched.

The walk starts at `__call__` and `forward`, and follows the names in the libraries' own code, never in a
user's. A function counts as stock if it was defined by the library under the name where it is found. So a
patch is found even if it is older than our import, and one that no call reaches does no harm.
"""

import dis
import functools
import sys
import types
from collections import defaultdict
from typing import Any, TypeGuard

import PIL.Image
import torch
from torchvision import tv_tensors

from .._base.versions import KERNEL_REGISTRY

ENTRY_POINTS = ("__call__", "_call_impl", "forward")
# The input types whose kernels we replace. Those of boxes and of users' own types run as they are.
PIXEL_TYPES = (torch.Tensor, PIL.Image.Image, tv_tensors.Image, tv_tensors.Video, tv_tensors.Mask)
# Their functions are checked, but not what those call in turn: that would be most of PIL for every class.
_OPAQUE = ("PIL.Image", "PIL.ImageColor", "torchvision.utils")
_PIL_CALLS = {"rotate": ["rotate", "transform", "transpose"]}  # PIL's methods that delegate their pixels
_ENHANCERS = ("Brightness", "Color", "Contrast", "Sharpness")
_IMPORTABLE = sys.stdlib_module_names | {"torch"}


class CallGraph:
    """Collects what a call of a library's class or function can reach."""

    def __init__(self, root: Any) -> None:
        self.patches: list[str] = []  # the qualified names of what has been replaced
        self.reached: dict[Any, set[str]] = defaultdict(set)  # the names of callables, by class or module
        self.functionals: list[object] = []  # the reached keys of v2's kernel registry
        self.attributes = set(ENTRY_POINTS)  # each name that the root's methods may read from `self`
        self._root, self._followed = root, set[object]()
        owners = root.__mro__[:-1] if isinstance(root, type) else [root]
        self._libraries = {_package(owner.__module__) for owner in owners} - {"torch", "dalivision"}
        self._libraries |= {"torchvision", "PIL"}
        if isinstance(root, type):
            for name in ENTRY_POINTS:
                self._visit_method(root, name)
        else:
            self._follow(root)

    def _visit_method(self, cls: type, name: str) -> None:
        """Records `cls.name` if it is a method, and follows it if it is stock or reports it as a patch."""
        base = next((each for each in cls.__mro__[:-1] if name in vars(each)), None)
        # A name such as `to` or `type` is that of a tensor's method, not the module's.
        if base is None or (base is torch.nn.Module and name not in ENTRY_POINTS):
            return
        value = _unwrap(vars(base)[name])
        # Translators read plain data just as the class does, and PIL's properties compute no pixels.
        is_method = callable(value) if cls is PIL.Image.Image else is_code(value)
        if not is_method or name in self.reached[cls]:
            return
        self.reached[cls].add(name)
        has_its_name = getattr(value, "__qualname__", None) == f"{base.__qualname__}.{name}"
        package = _package(base.__module__)
        homes = (package, "torch") if package == "dalivision" else (package,)  # we use torch's decorators
        if _home(value) in homes and (has_its_name or base is torch.nn.Module):
            self._follow(value, cls)
            if "super" in _names_in(value.__code__)[0]:
                self._visit_method(base.__mro__[1], name)
        else:
            self.patches.append(f"{base.__name__}.{name}")

    def _follow(self, function: Any, cls: type | None = None) -> None:
        """Visits the functions and methods that a library function's bytecode names, to find patches."""
        home, own = _home(function), sys.modules.get(function.__globals__["__name__"])
        if not self._is_library(own) or own.__name__ in _OPAQUE or (function, cls) in self._followed:
            return
        self._followed.add((function, cls))
        global_names, attributes = _names_in(function.__code__)
        if cls is self._root:
            self.attributes.update(attributes)
        for name in global_names:
            self._visit_global(own, name)
        modules = list(filter(self._is_library, map(vars(own).get, global_names)))
        for module in modules:  # with their submodules, as in `PIL.Image.new`
            modules += [
                x for x in map(vars(module).get, attributes) if self._is_library(x) and x not in modules
            ]
        for name in attributes:
            if cls and hasattr(cls, name):
                self._visit_method(cls, name)
            elif name[0] != "_":
                for method in _PIL_CALLS.get(name, [name]):
                    self._visit_method(PIL.Image.Image, method)
            for module in modules:
                self._visit_global(module, name)
        if "aug_fn" in attributes:  # timm's AugmentOp holds a function from this table
            for operation in vars(own).get("NAME_TO_OP", {}).values():
                if _home(operation) == home:
                    self._follow(operation)

    def _is_library(self, value: object) -> TypeGuard[types.ModuleType]:
        """Returns whether `value` is a module of torchvision, of PIL or of the root's own library."""
        return isinstance(value, types.ModuleType) and _package(value.__name__) in self._libraries

    def _visit_global(self, module: types.ModuleType, name: str) -> None:
        """Records a module's function, and follows it if it is stock or reports it as a patch."""
        value = vars(module).get(name)
        is_enhancer = module.__name__ == "PIL.ImageEnhance" and name in _ENHANCERS
        is_function = callable(value) and not isinstance(value, type) and not name[0].isupper()
        if not (is_enhancer or is_function) or name in self.reached[module]:
            return
        self.reached[module].add(name)
        has_its_name = name[0] == "_" or getattr(value, "__name__", None) == name
        if is_enhancer and has_its_name and value.__module__ == module.__name__ and isinstance(value, type):
            self._visit_method(value, "__init__")
            self._visit_method(value, "enhance")
        elif _home(value) in self._libraries and has_its_name:
            self._follow(value)
            self._visit_kernels(value)
        elif not _is_import(value, name):
            self.patches.append(f"{module.__name__}.{name}")

    def _visit_kernels(self, functional: Any) -> None:
        """Follows a v2 functional's registered kernels for pixels, and reports any that is not stock."""
        if functional not in KERNEL_REGISTRY or functional in self.functionals:
            return
        self.functionals.append(functional)
        for kind in PIXEL_TYPES:
            if kind not in KERNEL_REGISTRY[functional]:
                continue
            kernel = KERNEL_REGISTRY[functional][kind]
            while _home(kernel) == "torchvision" and (inner := getattr(kernel, "__wrapped__", None)):
                kernel = inner
            # A kernel's name has its functional's words, as in `get_image_size` for `get_size`.
            words = set(functional.__name__.split("_"))
            if _home(kernel) == "torchvision" and words <= set(kernel.__name__.split("_")):
                self._follow(kernel)
            else:
                self.patches.append(f"the kernel of {functional.__name__} for {kind.__name__}")


def is_code(value: object) -> bool:
    """Returns whether a class attribute is a callable or a descriptor, rather than plain data."""
    return callable(value) or hasattr(value, "__get__")


def _unwrap(method: object) -> Any:
    """Returns the function inside a static or class method, and any other value as it is."""
    return method.__func__ if isinstance(method, staticmethod | classmethod) else method


def _is_import(value: object, name: str) -> bool:
    """Returns whether `value` is a torch or stdlib function, imported as a name that ends in its own."""
    is_foreign = isinstance(value, types.BuiltinFunctionType) or _home(value) in _IMPORTABLE
    return is_foreign and name.endswith(getattr(value, "__name__", ""))


def _home(function: object) -> str | None:
    """Returns the package that defined a function. `functools.wraps` copies `__module__`, but no globals."""
    if type(function) is not types.FunctionType:
        return None
    return _package(function.__globals__.get("__name__", "builtins"))


def _package(module: str) -> str:
    """Returns the top-level package of a dotted module name."""
    return module.partition(".")[0]


@functools.cache
def _names_in(code: types.CodeType) -> tuple[list[str], list[str]]:
    """Returns the names of the globals, and of the attributes, that the code and its nested functions use."""
    named = [each for each in dis.get_instructions(code) if each.opcode in dis.hasname]
    global_names = {each.argval for each in named if each.opname == "LOAD_GLOBAL"}
    attributes = {each.argval for each in named if "ATTR" in each.opname or "METHOD" in each.opname}
    for nested in code.co_consts:
        if isinstance(nested, types.CodeType):
            global_names.update(_names_in(nested)[0])
            attributes.update(_names_in(nested)[1])
    return sorted(global_names), sorted(attributes)
