"""The differential test: every transform, on every kind of input, in every lowering."""

import inspect

import pytest
from torchvision import transforms as v1
from torchvision.transforms import _presets, v2

import dalivision
from dalivision._base.versions import add_note
from dalivision._trace.fallback import ANNOTATION_UTILITIES, LEFT_TO_TORCHVISION
from tests.support import contract, other_libraries
from tests.support.catalogue import CASES
from tests.support.inputs import INPUTS
from tests.support.oracle import EACH_LOWERING

pytestmark = pytest.mark.usefixtures("cuda_kernels_too")

# The only reasons for which a transform of the catalogue may run in torchvision.
FALLBACKS = {
    "kernels": ("PIL always antialiases",),
    "builtin": ("PIL always antialiases", "DALI has no"),
}
# Held to the contract in test_samples.py and test_fallback.py, since they need boxes or a function.
TESTED_APART = {v2.RandomIoUCrop, v1.Lambda, v2.Lambda}


@pytest.mark.parametrize("lowering", EACH_LOWERING)
@pytest.mark.parametrize("case", [*CASES, *other_libraries.CASES], ids=lambda case: case.name)
def test_transform_meets_the_contract(case, lowering):
    accepted = 0
    for number, (name, make) in enumerate(INPUTS.items()):
        for seed in range(number, 100, 13 if case.kind == "chain" else 50):
            arguments = (case, make(), lowering, seed, "noise" not in name)
            try:
                try:
                    accepted += contract.check(*arguments, strict=True) is not None
                except dalivision.UnsupportedTransform as refusal:
                    allowed = FALLBACKS["builtin" if "builtin" in lowering else "kernels"]
                    assert any(reason in str(refusal) for reason in allowed), refusal
                    accepted += contract.check(*arguments) is not None
            except Exception as error:
                add_note(error, f"{case.transform} on {name!r} with seed {seed}")
                raise
    assert accepted


def test_every_public_transform_is_accounted_for():
    classes = {
        cls
        for module in (v1, v2, _presets)
        for name, cls in inspect.getmembers(module, inspect.isclass)
        if not name.startswith("_") and cls.__module__.startswith("torchvision.") and "__call__" in dir(cls)
    }
    classes -= {v2.Transform, v1.InterpolationMode, v1.AutoAugmentPolicy}
    reasons = LEFT_TO_TORCHVISION | ANNOTATION_UTILITIES
    held = {type(case.transform) for case in CASES} & classes
    assert classes == held | TESTED_APART | ({cls for cls, reason in reasons.items() if reason} & classes)
