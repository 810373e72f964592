"""The calls in user code that materialize a lazy image: where each is, and how to avoid it."""

import dataclasses
import sys
import types
from collections.abc import Iterable

from .._io.encoded import printable

_LIBRARIES = frozenset({"torch", "torchvision", "PIL", "numpy", "copy", "dalivision"})
# What users write for these hooks of Python and NumPy.
_SPELLINGS = {"__array__": "np.array", "__array_interface__": "np.array", "first_access": "load"}
_ON_THE_BATCH = "Do it last in the transform, or on the batch"
_CURES = {
    "np.array numpy tobytes": "NumPy and OpenCV read pixels. To get a tensor, use torchvision's to_tensor or "
    "pil_to_tensor; otherwise do the resizing and the colour steps first",
    "min max amin amax mean std var sum any all item tolist unique getextrema getbbox getpixel getdata "
    "histogram": f"It reads the pixels' values. {_ON_THE_BATCH}",
    "rand_like randn_like normal_ uniform_ dropout Dropout GaussianNoise": "Noise is not computed lazily. "
    + _ON_THE_BATCH,
    "copy_ __setitem__": "It writes to part of a tensor. To pad a batch, stack the results of "
    "torch.nn.functional.pad",
    "save imshow show __repr__ __str__": "It shows or stores the pixels. Remove it if it is for debugging",
}
_CURE_OF = {name: cure for names, cure in _CURES.items() for name in names.split()}
# By library and name, the known calls that stay lazy only under a condition. The tables of calls fill it.
CONDITIONS: dict[tuple[str, str], str] = {}


@dataclasses.dataclass(slots=True)
class Forced:
    """A call in user code that materialized a lazy image.

    Attributes:
        operation, library: the function, method or stock transform that it called, and that one's package.
        file, line: where the call is. The line is 0 if the callable is itself a library's function.
        seconds: how long materializing took.
        reason: why a stock transform fell back, if that is the operation.
    """

    operation: str
    library: str
    file: str
    line: int
    seconds: float = 0.0
    reason: str = ""

    @property
    def place(self) -> str:
        """Its file and line, for messages."""
        return f"{printable(self.file)}:{self.line}" if self.line else "a library's function"

    @property
    def cure(self) -> str:
        """A sentence or two on how to keep the image lazy."""
        if self.reason:
            return f"It is not native here: {self.reason}."
        if condition := CONDITIONS.get((self.library, self.operation)):
            return f"It stays lazy only {condition}."
        otherwise = "With these arguments it is not among the lazy calls. Use one of those, or do it last"
        return f"{_CURE_OF.get(self.operation, otherwise)}."

    def __str__(self) -> str:
        return f"at {self.place}, for {printable(self.operation)}"


def describe_forced(calls: Iterable[Forced], total_seconds: float | None = None) -> list[str]:
    """Returns a line for each distinct call that materialized a lazy image, with its place and advice.

    Given the `total_seconds` of the work that the calls were part of, a line also has the call's count and
    share of that time, and the costliest comes first.
    """
    alike: dict[str, list[Forced]] = {}
    for call in calls:
        alike.setdefault(f"{printable(call.operation)} at {call.place}", []).append(call)
    if not total_seconds:
        return [f"{name}. {same[0].cure}" for name, same in alike.items()]
    shares = {name: sum(call.seconds for call in same) / total_seconds for name, same in alike.items()}
    return [
        f"{name} ({len(alike[name])}x, {shares[name]:.0%} of the time). {alike[name][0].cure}"
        for name in sorted(shares, key=shares.__getitem__, reverse=True)
    ]


def find_caller(outermost: types.CodeType) -> Forced:
    """Returns the innermost line of user code on the stack, and the library function that it has called.

    The search ends at a frame that runs the code `outermost`.
    """
    forced, is_named = Forced("an operation", "", "", 0), False
    frame: types.FrameType | None = sys._getframe(2)
    while frame is not None and (code := frame.f_code) is not outermost:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _LIBRARIES:
            forced.file, forced.line = code.co_filename, frame.f_lineno
            break
        if not is_named and (name := _operation_of(frame)):
            is_named = code.co_name == "trace_one"
            is_pil = package == "dalivision" and "pil" in frame.f_globals["__name__"]
            forced.operation = _SPELLINGS.get(name, name)
            forced.library = "PIL" if is_pil else "torch" if package == "dalivision" else package
        frame = frame.f_back
    return forced


def _operation_of(frame: types.FrameType) -> str | None:
    """Returns the name by which users know the function that a library's frame runs, or None if private."""
    name = frame.f_code.co_name
    if name in ("__torch_function__", "__torch_dispatch__"):
        function = frame.f_locals.get("function") or frame.f_locals.get("func")
        name = getattr(function, "__name__", "_")
        return getattr(function, "__self__").__name__ if name == "__get__" else name  # noqa: B009
    if name in ("forward", "__call__", "trace_one"):
        transform = frame.f_locals.get("transform" if name == "trace_one" else "self")
        return None if transform is None else getattr(transform, "__name__", type(transform).__name__)
    if name == "method":  # a lazy image's stand-in for one of PIL's
        return frame.f_locals.get("name")
    return name if name[0] not in "_<" or name.endswith("__") else None
