"""Code that treats images as plain tensors, in the styles of real projects, for the tests and the benchmarks.

`STYLES` maps a name to a list of transforms, and to a function that makes inputs from decoded CHW images.
"""

import functools
import random

import torch
from torchvision.transforms import v2


@functools.cache
def processor(name):
    import transformers

    # Before transformers 5, the processors that work on tensors had names of their own.
    suffix = "Fast" if transformers.__version__.startswith("4.") else ""
    return getattr(transformers, f"{name}ImageProcessor{suffix}")()


def clip_processor(image):
    return processor("CLIP")(image, return_tensors="pt")["pixel_values"][0]


def siglip_processor(image):
    return processor("Siglip")(image, return_tensors="pt")["pixel_values"][0]


def qwen_processor(image):
    return processor("Qwen2VL")(image, return_tensors="pt")["pixel_values"]


def channels_first(video):
    return video.permute(3, 0, 1, 2)


def subsample(clip, count=8):
    return torch.index_select(clip, 1, torch.linspace(0, clip.shape[1] - 1, count).long())


def normalize(clip):
    frames = (clip / 255.0).permute(1, 0, 2, 3)
    return v2.functional.normalize(frames, [0.45] * 3, [0.225] * 3).permute(1, 0, 2, 3)


def scale_short_side(clip):
    height, width = clip.shape[2:]
    factor = random.randint(256, 320) / min(height, width)
    size = (round(height * factor), round(width * factor))
    return torch.nn.functional.interpolate(clip, size=size, mode="bilinear", align_corners=False)


def crop_and_flip(clip, side=224):
    top, left = (random.randint(0, size - side) for size in clip.shape[2:])
    clip = clip[:, :, top : top + side, left : left + side]
    return clip.flip(-1) if random.random() < 0.5 else clip


def video_transform(video):
    """From a decoder's (T, H, W, C) to a model's (C, T, H, W)."""
    return crop_and_flip(scale_short_side(normalize(subsample(channels_first(video)))))


def as_decoded(images):
    """A decoder returns a CHW view of HWC memory."""
    return [image.permute(1, 2, 0).contiguous().permute(2, 0, 1) for image in images]


def as_videos(images, length=16):
    """One video for every four images."""
    return [torch.stack([x.roll(n, -1).permute(1, 2, 0) for n in range(length)]) for x in images[::4]]


STYLES = {
    "hf-clip": ([clip_processor], as_decoded),
    "hf-siglip": ([siglip_processor], as_decoded),
    "hf-qwen2-vl": ([qwen_processor], as_decoded),
    "video": ([video_transform], as_videos),
}
