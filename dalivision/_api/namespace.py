"""Makes a module of ours stand in for a namespace of torchvision's."""

import sys
from types import ModuleType


def mirror(original: ModuleType, name: str) -> None:
    """Gives module `name` each public attribute of `original` that it lacks."""
    ours = vars(sys.modules[name])
    for attribute, value in vars(original).items():
        if attribute.startswith("_") or attribute in ours:
            continue
        ours[attribute] = value
        if isinstance(value, ModuleType):
            sys.modules[f"{name}.{attribute}"] = value  # for `import dalivision.transforms.functional`
