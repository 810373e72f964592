"""Finds the private names of other libraries that a package depends on."""

import ast
import contextlib
import functools
import importlib
import inspect
import re
import sys
import textwrap
from pathlib import Path

_PRIVATE = re.compile(r"_(?!dalivision)[A-Za-z]\w*(?<!_)")


def foreign_private_names(package):
    """Returns those that it imports, reads from an object, spells in a string, overrides or inherits."""
    root = Path(package.__file__).parent
    used, own, classes = set(), set(), {}
    for path in root.rglob("*.py"):
        parts = path.relative_to(root.parent).with_suffix("").parts
        own.update(parts)
        tree = ast.parse(path.read_text())
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and not node.level:
                used.update([*node.module.split("."), *(alias.name for alias in node.names)])
            elif isinstance(node, ast.Import):
                used.update(part for alias in node.names for part in alias.name.split("."))
            elif isinstance(node, ast.Attribute) and not _is_of_self(node):
                used.add(node.attr)
            elif isinstance(node, ast.keyword) and node.arg:
                used.add(node.arg)
            elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
                used.update(str(node.value).split("."))
        own |= _defined_in(tree)
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                module = importlib.import_module(".".join(parts).removesuffix(".__init__"))
                classes[getattr(module, node.name)] = node
    inherited = set()
    for cls in classes:
        ours = [classes[base] for base in cls.__mro__ if base in classes]
        names = {name for node in ours for name in _defined_in(node) | _attributes_in(node)}
        inherited.update(*(names & _names_of(base) for base in cls.__mro__ if base not in classes))
        inherited |= {name for node in ours for name in _attributes_in(node)} - own
    return set(filter(_PRIVATE.fullmatch, (used - own) | inherited))


def _is_of_self(attribute):
    return getattr(attribute.value, "id", None) in ("self", "cls")


def _attributes_in(tree):
    return {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}


def _defined_in(tree):
    """Returns the names of its functions, classes, variables and parameters, and what it sets on `self`."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and _is_of_self(node):
            names.add(node.attr)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.Call) and node.keywords and ast.unparse(node.func) == "vars(self).update":
            names.update(keyword.arg for keyword in node.keywords if keyword.arg)
    return names


@functools.cache
def _names_of(cls):
    """Returns the attributes of another library's class and of its instances."""
    if cls.__module__.partition(".")[0] in sys.stdlib_module_names:
        return set()
    with contextlib.suppress(OSError, TypeError):  # it is compiled
        return {*vars(cls), *_defined_in(ast.parse(textwrap.dedent(inspect.getsource(cls))))}
    return set(vars(cls))
