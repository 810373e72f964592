"""PIL images are freed after a Compose has read them."""

import PIL.Image
from torchvision.transforms import v2

import dalivision
from tests.support import scenarios


def test_rgb_images_are_not_leaked():
    """Pillow 11.2's Arrow export never frees an RGB image."""
    compose = dalivision.Compose([v2.CenterCrop(8), v2.PILToTensor()], num_threads=1, strict=True)

    def transform_new_images(count):
        for _ in range(count):
            compose(PIL.Image.new("RGB", (1000, 1000), "red"))

    transform_new_images(3)
    with scenarios.measured_memory() as memory:
        transform_new_images(50)  # 200 MB
    assert memory.kept < 60e6
