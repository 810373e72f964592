"""Without DALI, and on a torchvision from the future."""

import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import io, sys, warnings
import torch, torchvision
from torchvision.transforms import v2
{change}
import dalivision
from tests.support.inputs import as_pil, detection_sample, photo, photos
from tests.support.oracle import ONE_LEVEL, assert_parity

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always", RuntimeWarning)
    recipe = [v2.RandomResizedCrop(20), v2.RandomApply([v2.ColorJitter(1)]), v2.ToDtype(torch.float32)]
    file = io.BytesIO()
    as_pil(photo()).save(file, "JPEG")
    for value in (photos(2), as_pil(photo()), photo().permute(1, 2, 0).numpy(), detection_sample()):
        assert_parity([v2.ToImage(), *recipe], value, bound=ONE_LEVEL)
    compose = dalivision.Compose([dalivision.Decode(), *recipe], num_threads=2)
    (batch,) = dalivision.DataLoader([file.getvalue()] * 3, 3, transform=compose)
    assert batch.shape == (3, 3, 20, 20)
    assert compose.batch([file.getvalue()] * 3).shape == (3, 3, 20, 20)
    dataset = torchvision.datasets.FakeData(3, transform=v2.Compose([v2.ToImage(), *recipe]))
    ((images, labels),) = dalivision.DataLoader(dataset, 3, lazy=True)
    assert type(images) is torch.Tensor and images.shape == (3, 3, 20, 20)
    print(compose.explain(file.getvalue()))
for warning in caught:
    print("Warning:", warning.message)
"""


@pytest.mark.parametrize(
    ("change", "warning", "is_native"),
    [
        ('sys.modules["nvidia.dali"] = None', "DALI is not available", False),
        ('torchvision.__version__ = "1.0.0+cpu"; del v2.ToTensor', "Run `dalivision check`", True),
        (
            "del v2._utils._get_fill, v2.AugMix._sample_dirichlet; "
            'sys.modules["torchvision.transforms._presets"] = None',
            "no longer has transforms.v2._utils._get_fill",
            False,
        ),
    ],
)
def test_results_are_torchvisions_after_one_warning(change, warning, is_native):
    command = [sys.executable, "-c", PROGRAM.format(change=change)]
    output = subprocess.check_output(command, timeout=300, cwd=Path(__file__).parents[2], text=True)
    explanation, only_warning = output.split("Warning:")
    assert warning in only_warning
    assert ("torchvision" not in explanation) == is_native
