"""The one reader of stored JSON: it checks a file's format version, upgrades it, and validates its shape.

Each format declares its keys in a `Stored` model, separate from the classes that use the data. Renaming a
field of those classes therefore cannot change a file format. Public results are the exception: their own
fields are the JSON keys.
"""

import functools
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, TypeAdapter, ValidationError

from kernelmut.errors import InputError, folded
from kernelmut.support.toml_document import whole
from kernelmut.support.user_files import read_json

_T = TypeVar("_T")

WholeNumber = Annotated[int, BeforeValidator(whole(0))]
"""A non-negative integer. It may also be written in quotes, or in a form such as 1e6."""
AnyCase = BeforeValidator(lambda value: folded(value) if isinstance(value, str) else value)
"""Lets a name be written in any letter case."""


class Stored(BaseModel):
    """The base of the models that declare a JSON object's keys. Undeclared keys are ignored."""

    # Most commands read few of the formats, so each is compiled when it is first used.
    model_config = ConfigDict(frozen=True, defer_build=True)


@dataclass(frozen=True)
class FileFormat(Generic[_T]):
    """One kind of JSON file."""

    name: str
    """What error messages call such a file, with its article, such as `a usable suite`."""
    shape: type[_T]
    version: int = 1
    """The newest `format_version`. A file that gives none is of version 1."""
    upgrades: Mapping[int, Callable[[Any], Any]] = field(default_factory=dict)
    """For each old version, the function that converts its data to the next version."""
    advice: str = ""
    """What the user can do about a file that does not have this shape."""

    def read(self, path: Path) -> _T:
        return self.parse(read_json(path), path)

    def parse(self, data: Any, source: object) -> _T:
        """Upgrade and validate parsed JSON. Errors name it by `source`, such as its path."""
        version = self.version_of(data, source)
        try:
            for older in range(version, self.version):
                data = self.upgrades[older](data) if older in self.upgrades else data
        except (KeyError, TypeError) as error:
            raise self.refusal(source, f"it is not whole as format {version} ({error!r})") from error
        try:
            return validated(self.shape, data)
        except ValueError as error:
            raise self.refusal(source, str(error)) from error

    def version_of(self, data: Any, source: object) -> int:
        """The data's format version. Raises if that is newer than this kernelmut can read."""
        try:
            version = validated(_Versioned, data).format_version if isinstance(data, dict) else 1
        except ValueError as error:
            raise self.refusal(source, str(error)) from error
        if version > self.version:
            raise InputError(
                f"{source} has format {version}, newer than this kernelmut reads, or is not {self.name}"
            )
        return version

    def refusal(self, source: object, reason: str) -> InputError:
        return InputError(f"{source} is not {self.name}: {reason}" + f". {self.advice}" * bool(self.advice))


class _Versioned(Stored):
    format_version: WholeNumber = 1


def validated(shape: type[_T], data: object) -> _T:
    """Convert parsed JSON to this type, or raise a `ValueError` that names the first key that is wrong."""
    try:
        value: _T = _adapter(shape).validate_python(data)  # type: ignore[arg-type]
    except ValidationError as error:
        raise ValueError(_in_words(error.errors()[0])) from error
    return value


@functools.cache
def _adapter(shape: Any) -> TypeAdapter[Any]:
    return TypeAdapter(shape)


def _in_words(error: Mapping[str, Any]) -> str:
    place = ".".join(map(str, error["loc"]))
    subject = f"'{place}'" if place else "it"
    if error["type"] == "missing":
        return f"it lacks {subject}"
    if error["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"it has the unknown key {subject}"
    if error["type"] == "value_error":
        cause = str(error["ctx"]["error"])
        # The `whole` reader, shared with TOML files, names only what was expected, so it needs a sentence.
        if not cause.startswith("a whole number"):
            return f"in {subject}, {cause}" if place else cause
        wanted = f"be {cause}"
    elif error["type"] in ("model_type", "dataclass_type", "dict_type"):
        wanted = "be an object"
    else:
        wanted = error["msg"].partition("should ")[2].partition(", unable")[0] or error["msg"]
    return f"{subject} must {wanted}, not {reprlib.repr(error['input'])}"
