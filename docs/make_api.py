"""Writes api.md from the public docstrings and the tables of lazy calls.

python -m docs.make_api
"""

import collections
import inspect
import re
import textwrap
from pathlib import Path

import dalivision
from dalivision._lazy import functionals, pil_calls, tensor_calls

PAGE, WIDTH = Path(__file__).with_name("api.md"), 110
# Each public class, with the methods that users call.
METHODS = {
    "DataLoader": "explain state_dict load_state_dict",
    "Compose": "forward batch explain preview",
    "Decode": "",
    "DecodeVideo": "",
    "Views": "",
    "Track": "",
    "Geometry": "invert",
    "PipelineCHW": "run",
    "UnsupportedTransform": "",
}
# Under each heading, the names and conditions of its calls.
LAZY_CALLS = {
    "Functionals of v1 and v2": sorted((call.name, call.condition) for call in functionals.KNOWN_CALLS),
    "PIL": [(call.name.removeprefix("Image.Image."), call.condition) for call in pil_calls.KNOWN_CALLS],
    "Tensors": [
        (name.replace("__getitem__", "x[index]"), row.condition)
        for row in tensor_calls.KNOWN_CALLS
        for name in row.names.split()
        if not name.endswith("_") or name in ("__getitem__", "requires_grad_")
    ],
}
INTRODUCTION = """\
# API reference

Generated from the docstrings by `python -m docs.make_api`. `help()` also shows types and examples. Besides
these classes, only `__version__` and the [import swaps](usage.md#compose) in `transforms` are public.
"""
LAZY_INTRODUCTION = """\
## Calls that stay lazy

These calls on a [lazy image](usage.md#your-own-code) need no pixels. Nor do its size and dtype, a
[native](compatibility.md) transform or container, or a `dalivision.Compose`. Any other call materializes it.
A tensor's arithmetic stays lazy as an operator, and in place, too.
"""


def signature(name, function):
    """Returns a call's arguments and their defaults, as a block of text."""
    parameters = [
        each.replace(annotation=inspect.Parameter.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return textwrap.fill(f"`{name}{inspect.Signature(parameters)}`", WIDTH, break_long_words=False)


def markdown(docstring):
    """Returns a Google-style docstring with its arguments as a list, and without its example."""
    prose, *sections = re.split(r"\n\n(\w+):\n", inspect.cleandoc(docstring))
    parts = [prose]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title != "Example":
            entries = re.sub(r"^ +", "  ", textwrap.dedent(body), flags=re.MULTILINE)
            parts.append(re.sub(r"^(\w[\w, ]*):", r"- **`\1`**:", entries, flags=re.MULTILINE))
    return "\n\n".join(parts)


def describe_class(name):
    cls = getattr(dalivision, name)
    parts = [f"## {name}"]
    if name not in ("PipelineCHW", "UnsupportedTransform"):
        parts.append(signature(name, cls))
    parts.append(markdown(cls.__doc__))
    for method in METHODS[name].split():
        function = getattr(cls, method)
        parts.append(f"**{signature(f'.{method}', function)}**\n{markdown(function.__doc__)}")
    return "\n\n".join(parts) + "\n"


def describe_calls(title, calls):
    """Returns a table's calls as a list, with an item for each condition."""
    by_condition = collections.defaultdict(list, {"": []})
    for name, condition in calls:
        by_condition[condition].append(f"`{name}`")
    items = [
        ", ".join(names) + f" {condition}".rstrip() for condition, names in by_condition.items() if names
    ]
    lines = (textwrap.fill(f"- {item}", WIDTH, subsequent_indent="  ") for item in items)
    return "\n".join([f"### {title}", "", *lines, ""])


def page():
    """Returns the text of api.md."""
    classes = map(describe_class, METHODS)
    calls = (describe_calls(*table) for table in LAZY_CALLS.items())
    return "\n".join([INTRODUCTION, *classes, LAZY_INTRODUCTION, *calls])


if __name__ == "__main__":
    PAGE.write_text(page())
