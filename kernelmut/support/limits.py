"""How much kernelmut takes on. Each limit is at least three times the most that real code has needed."""

from dataclasses import dataclass

from kernelmut.errors import InputError


class LimitError(InputError):
    """The input may be sound, but there is too much of it."""


@dataclass(frozen=True)
class Limit:
    """The most of something that kernelmut accepts, with advice for the error."""

    most: int
    unit: str
    advice: str

    def __str__(self) -> str:
        return f"{self.most:,} {self.unit}"

    def require(self, amount: int, what: object) -> None:
        """Raise if an amount is over the limit. `what` names the thing in the error, such as by its path."""
        if amount > self.most:
            raise self.refusal(what)

    def refusal(self, what: object) -> LimitError:
        return LimitError(f"{what} is over the limit of {self}: {self.advice}")


TEXT_BYTES = Limit(4 * 2**20, "bytes for Python or TOML", "split the file")
JSON_BYTES = Limit(64 * 2**20, "bytes for JSON", "split the file")
KERNEL_BYTES = Limit(32 * 2**20, "bytes of files with kernels", "name its folders one at a time")
STATEMENT_LENGTH = Limit(20_000, "characters in a statement", "split it, or end it with # kernelmut: skip")
CODE_NESTING = Limit(150, "levels of nested code", "give parts of it names of their own")
DATA_NESTING = Limit(32, "levels of nested data", "no format that kernelmut reads needs so many")
MUTANTS = Limit(1_000_000, "mutants", "name fewer targets or rules")
CASES = Limit(100_000, "cases", "use fewer draws or sizes")
TENSOR_BYTES = Limit(128 * 2**30, "bytes of inputs", "use smaller sizes")
INTERPRETED_BYTES = Limit(2**30, "bytes of inputs on the interpreter", "use smaller sizes, or a GPU")
