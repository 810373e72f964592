"""Transforms in the styles that people write them, for the tests and the benchmarks."""

import math
import random

import PIL.ImageFilter
import PIL.ImageOps
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2


class CropWithoutRetries(v1.RandomResizedCrop):
    """It clips a window that is too large, and does not draw again."""

    @staticmethod
    def get_params(image, scale, ratio):
        _, height, width = v1.functional.get_dimensions(image)
        area = height * width * torch.empty(1).uniform_(*scale).item()
        aspect = math.exp(torch.empty(1).uniform_(*map(math.log, ratio)).item())
        rows, columns = min(round((area / aspect) ** 0.5), height), min(round((area * aspect) ** 0.5), width)
        top, left = (torch.randint(spare + 1, (1,)).item() for spare in (height - rows, width - columns))
        return top, left, rows, columns


class SometimesBlur(v1.RandomApply):
    def __init__(self, p=0.5):
        super().__init__([v1.GaussianBlur(9, (0.1, 2.0))], p)


class SometimesIoUCrop(v2.RandomIoUCrop):
    def __init__(self, p=0.5):
        super().__init__()
        self.p = p

    def __call__(self, *inputs):
        if torch.rand(1) >= self.p:
            return inputs if len(inputs) > 1 else inputs[0]
        return super().forward(*inputs)


class BlurAndSolarize:
    def __call__(self, image):
        if random.random() < 0.5:
            image = image.filter(PIL.ImageFilter.GaussianBlur(random.uniform(0.1, 2.0)))
        return PIL.ImageOps.solarize(image) if random.random() < 0.2 else image


def resize_crop_and_flip(image):
    image = v1.functional.resize(image.convert("RGB"), 256)
    top, left = (random.randint(0, side - 224) for side in image.size[::-1])
    image = v1.functional.crop(image, top, left, 224, 224)
    return v1.functional.hflip(image) if random.random() < 0.5 else image


class Sharpen(v2.Transform):
    def make_params(self, inputs):
        return {"factor": torch.empty(1).uniform_(0.5, 1.5).item()}

    def transform(self, inpt, params):
        return self._call_kernel(v2.functional.adjust_sharpness, inpt, sharpness_factor=params["factor"])


class TwoOf(v2.Transform):
    def __init__(self, members):
        super().__init__()
        self.members = members

    def forward(self, *inputs):
        outputs = inputs if len(inputs) > 1 else inputs[0]
        for index in sorted(torch.randperm(len(self.members))[:2].tolist()):
            outputs = self.members[index](outputs)
        return outputs


def to_signed(image):
    return image.float() / 127.5 - 1


JITTERS = [v2.ColorJitter(**{name: 0.3}) for name in ("brightness", "contrast", "saturation")]
V1_CROP = [v1.RandomResizedCrop(224), v1.RandomHorizontalFlip()]
# Each list, whether it takes PIL images, and whether it needs `lazy`. Conversion and Normalize follow.
LISTS = {
    "own-subclass": ([CropWithoutRetries(224, interpolation=3), v1.RandomHorizontalFlip()], True, False),
    "own-init": ([*V1_CROP, SometimesBlur()], True, False),
    "own-pil": ([*V1_CROP, v1.ColorJitter(0.4, 0.4, 0.2, 0.1), BlurAndSolarize()], True, True),
    "own-functional": ([resize_crop_and_flip], True, True),
    "own-container": ([TwoOf([*JITTERS, Sharpen()]), v2.Resize((224, 224))], False, True),
    "own-arithmetic": ([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), to_signed], False, True),
}
