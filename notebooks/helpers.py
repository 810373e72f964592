"""What the notebooks share: photos, a compact way to show pictures, and a timer."""

import io
import statistics
import time

import IPython.display
import PIL.Image
import skimage.data
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def photo(name):
    """One of scikit-image's photos, which are CC0 or in the public domain."""
    return PIL.Image.fromarray(getattr(skimage.data, name)())


def show(picture):
    """As a JPEG, which keeps the notebook small."""
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=80)
    IPython.display.display(IPython.display.Image(file.getvalue()))


def milliseconds(function, repeats=15):
    times = []
    function()  # which may have to compile
    for seed in range(repeats):
        torch.manual_seed(seed)
        start = time.perf_counter()
        function()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)
