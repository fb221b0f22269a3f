"""Limits on the size of inputs. Each is at least three times the most that real code has needed."""

from dataclasses import dataclass

from kernelmut.errors import InputError


class LimitError(InputError):
    """An input exceeds a size limit, although it may be valid otherwise."""


@dataclass(frozen=True)
class Limit:
    """An upper limit on some quantity, with the advice that the error gives when it is exceeded."""

    most: int
    unit: str
    advice: str

    def __str__(self) -> str:
        return f"{self.most:,} {self.unit}"

    def require(self, amount: int, what: object) -> None:
        """Raise if `amount` is over the limit. The error calls the input `what`, which may be a path."""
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
