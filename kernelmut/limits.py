"""How much kernelmut takes on. docs/limits.md sets each limit beside the most that real code needs."""

from dataclasses import dataclass

from kernelmut.errors import InputError


class LimitError(InputError):
    """The input may be sound, but there is too much of it."""


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str
    advice: str

    def __str__(self) -> str:
        return f"{self.most:,} {self.unit}"

    def require(self, amount: int, what: object) -> None:
        """`what` is how the user knows the thing measured, such as by its path."""
        if amount > self.most:
            raise self.refusal(what)

    def refusal(self, what: object) -> LimitError:
        return LimitError(f"{what} is over the limit of {self}: {self.advice}")


TEXT_BYTES = Limit(4 * 2**20, "bytes for Python or TOML", "split the file")
JSON_BYTES = Limit(64 * 2**20, "bytes for JSON", "split the file")
CODE_NESTING = Limit(200, "levels of nested code", "give parts of it names of their own")
DATA_NESTING = Limit(32, "levels of nested data", "no format that kernelmut reads needs so many")
MUTANTS = Limit(1_000_000, "mutants", "name fewer targets")
TENSOR_BYTES = Limit(2**40, "bytes of inputs", "use smaller sizes")
