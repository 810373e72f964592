"""The package's version, and the name under which its public classes are pickled."""

VERSION = "0.2.0"


class PublicModule(str):
    """The `__module__` of a public class: it reads "dalivision", but looks up as the defining module.

    So pickles and reprs hold no private name, while `inspect.getsource` and `typing.get_type_hints`, which
    go through `sys.modules`, find the right file.
    """

    _private: str

    def __new__(cls, private: str) -> "PublicModule":
        self = super().__new__(cls, "dalivision")
        self._private = private
        return self

    def __eq__(self, other: object) -> bool:
        return other is self or (type(other) is str and other in ("dalivision", self._private))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._private)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, ("dalivision",)
