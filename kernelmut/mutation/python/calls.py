"""Describe a call by its function's canonical name, such as `tl.load`, and its arguments by parameter."""

from collections.abc import Sequence
from dataclasses import dataclass

import libcst as cst

from kernelmut.mutation.python.names import Names

LAUNCH = "kernel[grid]"
ATOMICS = tuple(f"tl.atomic_{name}" for name in ("add", "max", "min", "and", "or", "xor", "xchg"))
ACCESSES = ("tl.load", "tl.store", "tl.atomic_cas", *ATOMICS)
RANGES = ("range", "tl.range", "tl.static_range")
REDUCTIONS = ("tl.sum", "tl.max", "tl.min", "tl.argmax", "tl.argmin", "tl.reduce")
ROOTS = ("tl.sqrt", "tl.sqrt_rn", "tl.rsqrt")
EXTREMES = ("tl.maximum", "tl.minimum", "max", "min")

# Leading parameters only, as far as rules need them. Any other function is taken to have (x, y).
_PARAMETERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(ATOMICS, ("pointer", "val", "mask", "sem", "scope")),
    **dict.fromkeys(RANGES, ("arg1", "arg2", "step")),
    **dict.fromkeys(REDUCTIONS, ("input", "axis")),
    "tl.advance": ("base", "offsets"),
    "tl.arange": ("start", "end"),
    "tl.associative_scan": ("input", "axis", "combine_fn", "reverse"),
    "tl.atomic_cas": ("pointer", "cmp", "val", "sem", "scope"),
    "tl.cast": ("input", "dtype"),
    "tl.cdiv": ("x", "div"),
    "tl.clamp": ("x", "min", "max"),
    "tl.cumprod": ("input", "axis", "reverse"),
    "tl.cumsum": ("input", "axis", "reverse"),
    "tl.dot": ("input", "other", "acc", "input_precision", "allow_tf32"),
    "tl.full": ("shape", "value", "dtype"),
    "tl.load": ("pointer", "mask", "other"),
    "tl.make_block_ptr": ("base", "shape", "strides", "offsets", "block_shape", "order"),
    "tl.num_programs": ("axis",),
    "tl.program_id": ("axis",),
    "tl.store": ("pointer", "value", "mask"),
    "tl.where": ("condition", "x", "y"),
    "tl.zeros": ("shape", "dtype"),
    "tl.zeros_like": ("input",),
    ".sum": ("input", "dim"),
}
_TIGHT_EQUAL = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))


@dataclass(frozen=True)
class Call:
    """A call, with its function's canonical name and its arguments by parameter name.

    `name` is like "tl.load" or "range", or ".stride" for a method in host code, or `LAUNCH` for a launch.
    """

    name: str
    node: cst.Call
    positional: tuple[cst.BaseExpression, ...]  # A method's receiver comes first.
    arguments: dict[str, cst.BaseExpression]

    def get(self, parameter: str) -> cst.BaseExpression | None:
        """An argument, however it was passed. An explicit `None` counts as absent."""
        value = self.arguments.get(parameter)
        return None if isinstance(value, cst.Name) and value.value == "None" else value

    @property
    def first(self) -> cst.BaseExpression | None:
        return self.get(_parameters_of(self.name)[0])

    def without(self, *parameters: str) -> cst.Call:
        """The call without these arguments. One that a positional argument follows becomes `None` instead."""
        return self.without_value(*(self.arguments.get(parameter) for parameter in parameters))

    def without_value(self, *dropped: cst.BaseExpression | None) -> cst.Call:
        kept: list[cst.Arg] = []
        for arg in reversed(self.node.args):
            if arg.value not in dropped:
                kept.insert(0, arg)
            elif kept and kept[0].keyword is None:
                kept.insert(0, arg.with_changes(value=cst.Name("None")))
        return self._with_args(kept)

    def with_argument(self, parameter: str, value: cst.BaseExpression) -> cst.Call:
        """The call with an argument replaced, or added as a keyword."""
        args = self.node.args
        if old := self.arguments.get(parameter):
            return self._with_args([a.with_changes(value=value) if a.value is old else a for a in args])
        added = cst.Arg(value, keyword=cst.Name(parameter), equal=_TIGHT_EQUAL)
        if not args:
            return self._with_args([added])
        separator = args[-2].comma if len(args) > 1 else cst.MaybeSentinel.DEFAULT
        last = args[-1].with_changes(comma=separator, whitespace_after_arg=cst.SimpleWhitespace(""))
        return self._with_args([*args[:-1], last, added])

    def _with_args(self, args: Sequence[cst.Arg]) -> cst.Call:
        if not args:
            return self.node.with_changes(args=())
        # The last argument carries the layout of the closing parenthesis.
        old = self.node.args[-1] if self.node.args else args[-1]
        last = args[-1].with_changes(comma=old.comma, whitespace_after_arg=old.whitespace_after_arg)
        return self.node.with_changes(args=(*args[:-1], last))


def read_call(node: cst.Call, names: Names, *, in_kernel: bool) -> Call:
    """Describe a call node as a `Call`."""
    positional = [arg.value for arg in node.args if arg.keyword is None and not arg.star]
    function = node.func
    if isinstance(function, cst.Subscript):
        name = LAUNCH
    elif in_kernel and any(arg.star for arg in node.args):
        name = ""  # Which parameter each argument reaches is unknown.
    elif isinstance(function, cst.Attribute) and not names.is_imported(function):
        # In a kernel `x.sum(0)` is `tl.sum(x, 0)`, and `x.to(dtype)` is `tl.cast(x, dtype)`.
        method = function.attr.value
        name = f"tl.{'cast' if method == 'to' else method}" if in_kernel else f".{method}"
        if name in ACCESSES and positional and isinstance(positional[0], cst.List | cst.Tuple):
            name = f".{method}"  # A tensor descriptor's method, which takes offsets and has no mask.
        positional.insert(0, function.value)
    else:
        name = names.resolve(function)
    arguments = dict(zip(_parameters_of(name), positional, strict=False))
    arguments.update((arg.keyword.value, arg.value) for arg in node.args if arg.keyword)
    return Call(name, node, tuple(positional), arguments)


def _parameters_of(name: str) -> tuple[str, ...]:
    return _PARAMETERS.get(name, ("x", "y"))
