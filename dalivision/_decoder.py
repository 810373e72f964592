"""DALI's image decoder, as the head of a graph in either lowering."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from nvidia.dali import fn
from nvidia.dali.data_node import DataNode

from ._encoded import Encoded
from ._steps import Crop

# All decoded images of a run are in memory at once.
DECODER_CAPACITY = 64


def decoded_window(device: str) -> DataNode:
    """Decodes only a window of each file, to HWC RGB."""
    window = fn.external_source(name="window_start"), fn.external_source(name="window_shape")
    return fn.decoders.image_slice(
        fn.external_source(name="encoded", no_copy=True),
        start=window[0],
        shape=window[1],
        axis_names="HW",
        device="cpu" if device == "cpu" else "mixed",
        adjust_orientation=False,
        jpeg_fancy_upsampling=True,
    )


def decoder_inputs(files: Sequence[Encoded], windows: Sequence[Crop]) -> dict[str, Any]:
    table = np.array(windows, np.int32)
    return {
        "encoded": [np.frombuffer(file.data, np.uint8) for file in files],
        "window_start": table[:, :2].copy(),
        "window_shape": table[:, 2:].copy(),
    }
