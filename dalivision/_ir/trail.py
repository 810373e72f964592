"""Where the pixels of a tracked picture have come from."""

from dataclasses import dataclass

from .._base.errors import Declined
from .steps import IDENTITY, Form, Matrix, Step, product


@dataclass(frozen=True, slots=True)
class Trail:
    """The affine map from a tracked picture back to its input. Under a plan, its numbers may be columns.

    Attributes:
        input_size, size: the height and the width where it starts, and by now.
        matrix: takes a point of the picture so far to that of the input.
        problem: why there is no true matrix, if there is none.
    """

    input_size: tuple[int, int]
    size: tuple[int, int]
    matrix: Matrix = IDENTITY
    problem: str | None = None

    def after(self, step: Step, form: Form) -> "Trail":
        """Returns the coordinate map composed with one more step, applied to frames of this form."""
        try:
            matrix = product(self.matrix, step.source_map(form))
        except Declined as refusal:
            return Trail(self.input_size, self.size, self.matrix, self.problem or str(refusal))
        return Trail(self.input_size, step.form_after(form)[1:3], matrix, self.problem)

    def continuing(self, earlier: "Trail | None") -> "Trail":
        """Returns this coordinate map composed with an earlier one, so that it leads to that one's input."""
        if earlier is None or earlier.matrix is IDENTITY:
            return self
        return Trail(earlier.input_size, self.size, product(earlier.matrix, self.matrix))
