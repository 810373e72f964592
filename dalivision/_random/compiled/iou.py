"""RandomIoUCrop's search for a window."""

from ..._jit.casts import f32
from ..._jit.pointers import view
from ..samplers import sampler
from .draws import Words

_MOST_COMPARISONS = 10**7


@sampler(bool, int, int, int, int)
def iou_window(
    draws: Words,
    height: int,
    width: int,
    least_scale: float,
    most_scale: float,
    narrowest: float,
    widest: float,
    trials: int,
    options_at: int,
    option_count: int,
    boxes_at: int,
    box_count: int,
) -> tuple[bool, int, int, int, int]:
    """Whether RandomIoUCrop crops; and its top, left, height and width.

    Boxes are float32 XYXY. Options are float32 too, and infinite for "leave it".
    Each sum is rounded as torchvision's is.
    """
    options, boxes = (
        view(int(options_at), int(option_count), f32),
        view(int(boxes_at), 4 * int(box_count), f32),
    )
    least, span = f32(least_scale), f32(most_scale - least_scale)
    for _ in range(int(_MOST_COMPARISONS / (trials + 1) / (box_count + 1))):
        least_overlap = options[draws.below(option_count)]
        if least_overlap > 1:
            return False, 0, 0, 0, 0
        for _ in range(int(trials)):
            columns = int(f32(width) * (least + span * f32(draws.uniform(0.0, 1.0))))
            rows = int(f32(height) * (least + span * f32(draws.uniform(0.0, 1.0))))
            if not rows:
                draws.give_up()  # torchvision divides by it
            if not narrowest <= columns / max(rows, 1) <= widest:
                continue
            left = f32(int(f32(width - columns) * f32(draws.uniform(0.0, 1.0))))
            top = f32(int(f32(height - rows) * f32(draws.uniform(0.0, 1.0))))
            right, bottom = left + f32(columns), top + f32(rows)
            for at in range(0, len(boxes), 4):
                x1, y1, x2, y2 = boxes[at], boxes[at + 1], boxes[at + 2], boxes[at + 3]
                if left < f32(0.5) * (x1 + x2) < right and top < f32(0.5) * (y1 + y2) < bottom:
                    across, down = min(x2, right) - max(x1, left), min(y2, bottom) - max(y1, top)
                    shared = max(across, f32(0)) * max(down, f32(0))
                    union = (x2 - x1) * (y2 - y1) + (right - left) * (bottom - top) - shared
                    if not shared / union < least_overlap:
                        return True, int(top), int(left), rows, columns
    draws.give_up()  # torchvision may search for ever, but it can be interrupted
    return False, 0, 0, 0, 0
