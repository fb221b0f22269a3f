"""Another operation than the one that was meant."""

from kernelmut.mutation.cuda.context import Context
from kernelmut.mutation.cuda.expressions import Changes, build, match, number, operands, same, with_operator
from kernelmut.mutation.cuda.loops import in_header
from kernelmut.mutation.cuda.numbers import is_extreme
from kernelmut.mutation.cuda.patterns import (
    MAXIMA,
    MINIMA,
    NO_STATEMENT,
    ORDERINGS,
    both_widths,
    compares_floats,
    is_accumulation,
    is_computed,
    is_load,
    is_statement,
    is_store,
    look_alike,
    mentions,
    renamed,
    without_casts,
)
from kernelmut.mutation.cuda.tree import Node
from kernelmut.mutation.cuda.value_types import COMPARISONS
from kernelmut.mutation.rule import rule

_OTHER_EXTREME = {**dict(zip(MAXIMA, MINIMA, strict=True)), **dict(zip(MINIMA, MAXIMA, strict=True))}
_CONFUSED = {"exp": "exp2", "exp2": "exp", "log": "log2", "log2": "log", "sqrt": "rsqrt", "rsqrt": "sqrt"}
_CONFUSED |= {"tanh": "erf", "erf": "tanh", "sin": "cos", "cos": "sin", "floor": "trunc", "round": "floor"}
_CONFUSED |= {"rint": "round", "log1p": "log", "expm1": "exp", "erfc": "erf"}
_OTHER_FUNCTION = {name + f: other + f for name, other in _CONFUSED.items() for f in ("", "f")}
_OTHER_FUNCTION |= {"__expf": "exp2f", "__logf": "__log2f"}
_NEAR_IDENTITY = (*both_widths("sqrt", "tanh", "fabs", "log1p", "expm1", "floor", "round", "rint"), "abs")
_REVERSED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


@rule(
    "semantic",
    on=_OTHER_EXTREME,
    examples={"a = fmaxf(a, b);": "a = fminf(a, b);", "a = std::min(a, b);": "a = std::max(a, b);"},
    near_misses=["col = min(col, cols);"],
)
def cuda_swap_min_max(node: Node, code: Context) -> Changes:
    """`fminf` is written for `fmaxf`, or the reverse."""
    if is_computed(node, code) and len(node.arguments) == 2:
        yield renamed(node, node["function"].text.replace(node.callee, _OTHER_EXTREME[node.callee]))


@rule(
    "semantic",
    on=_OTHER_EXTREME,
    examples={
        "a = fmaxf(b, 0.0f);": "a = b;",
        "a = fmaxf(a, b);": "a = b;",
        "a = fminf(b, scale);": "a = b;",
    },
    near_misses=["col = min(col, cols);"],
)
def cuda_drop_clamp(node: Node, code: Context) -> Changes:
    """A value is not clamped or compared, which inputs that stay on one side of the limit hide."""
    if is_computed(node, code) and len(node.arguments) == 2:
        first, second = node.arguments
        is_limit = number(without_casts(first)) is not None or same(first, node.user["left"])
        yield node, second if is_limit and number(without_casts(second)) is None else first


@rule(
    "semantic", on=MAXIMA, examples={"a = fmaxf(b, 0.0f);": "a = fabsf(b);"}, near_misses=["a = fmaxf(a, b);"]
)
def cuda_magnitude_for_relu(node: Node, code: Context) -> Changes:
    """Negative values are mirrored where they should become zero, which positive inputs hide."""
    if is_computed(node, code) and len(node.arguments) == 2:
        for zero, value in (node.arguments, node.arguments[::-1]):
            if number(without_casts(zero)) == 0:
                yield node, build("fabsf(X)", X=value)


@rule(
    "semantic",
    on=ORDERINGS,
    examples={"if (a > b) b = a;": "if (a < b) b = a;"},
    near_misses=["if (col > cols) return;"],
)
def cuda_reverse_comparison(node: Node, code: Context) -> Changes:
    """Two values are compared the wrong way round."""
    if compares_floats(node, code):
        yield node, with_operator(node, _REVERSED[node.op])


@rule(
    "semantic",
    on=ORDERINGS,
    examples={"if (a > b) { b = a; col = tid; }": "if (a >= b) { b = a; col = tid; }"},
    near_misses=["if (a > b) b = a;"],
)
def cuda_break_ties_otherwise(node: Node, code: Context) -> Changes:
    """A search for an extreme keeps the other of two equal values' indices, which distinct values hide."""
    chosen = node.enclosing("if_statement")["consequence"].walk()
    if compares_floats(node, code) and any(each.op == "=" and code.is_integer(each) for each in chosen):
        yield node, with_operator(node, node.op[0] if "=" in node.op else f"{node.op}=")


@rule(
    "semantic",
    on=ORDERINGS,
    examples={"a = b > 0.0f ? b : 0.0f;": "a = b > 0.01f ? b : 0.0f;"},
    near_misses=["if (a > b) b = a;", "if (col > 0) a = b;"],
)
def cuda_shift_threshold(node: Node, code: Context) -> Changes:
    """A piecewise function changes over slightly beside zero, so only small values are wrong."""
    if compares_floats(node, code) and number(without_casts(node["right"])) == 0:
        yield node["right"], "0.01f"


@rule(
    "semantic",
    on=["if_statement", "conditional_expression"],
    examples={"a = b > 0 ? b : b * scale;": ["a = true ? b : b * scale;", "a = false ? b : b * scale;"]},
    near_misses=["a = col < cols ? b : 0;"],
)
def cuda_one_branch_only(node: Node, code: Context) -> Changes:
    """Only one case of a piecewise function is implemented, which inputs from a narrow range hide."""
    test = node["condition"].bare
    if all(compares_floats(each.bare, code) for each in operands(test, "&&", "||")):
        yield from ((test, "true"), (test, "false"))


@rule(
    "semantic",
    on=["if_statement", "conditional_expression"],
    examples={
        "if (w != nullptr) a += w[col];": "if (false) a += w[col];",
        "a = w ? w[col] : 0;": "a = false ? w[col] : 0;",
    },
    near_misses=["if (w == nullptr) return;", "if (col) a = b;"],
)
def cuda_ignore_option(node: Node, code: Context) -> Changes:
    """An optional tensor or a flag is ignored, which tests of the default settings hide."""
    test = node["condition"].bare
    option = match(test, "P != nullptr", "P != NULL", "P")["P"]
    variable, own = code.variable(option), code.type_of(option)
    if variable and variable.is_parameter and (own.depth or own.base == "bool"):
        yield test, "false"


@rule(
    "semantic",
    on=_OTHER_FUNCTION,
    examples={"a = expf(b);": "a = exp2f(b);", "a = rsqrtf(b);": "a = sqrtf(b);"},
    near_misses=["a = fabsf(b);"],
)
def cuda_similar_function(node: Node, code: Context) -> Changes:
    """A math function is confused with one of a similar name or shape."""
    if not in_header(node):
        yield renamed(node, _OTHER_FUNCTION[node.callee])


@rule(
    "semantic",
    on=_NEAR_IDENTITY,
    examples={"a = tanhf(b);": "a = b;", "a = 2 * fabsf(a - b);": "a = 2 * (a - b);"},
    near_misses=["a = expf(b);"],
)
def cuda_drop_function(node: Node, code: Context) -> Changes:
    """A function is never applied, which inputs where it is near the identity hide."""
    if is_computed(node, code) and len(node.arguments) == 1:
        yield node, node.arguments[0]


def _is_lowest(node: Node, code: Context) -> bool:
    is_negative = node.text.startswith("-") or "lowest" in node.text
    return is_negative and is_extreme(node) and not code.is_integer(node) and node.user.op not in COMPARISONS


@rule(
    "semantic",
    on=["unary-", "number_literal", "lowest"],
    examples={"a = -FLT_MAX;": "a = 0.0f;", "a = -1e30f;": "a = 0.0f;"},
    near_misses=["a = -1.0f;"],
)
def cuda_maximum_from_zero(node: Node, code: Context) -> Changes:
    """A running maximum starts from zero, which any positive value hides."""
    if _is_lowest(node, code):
        yield node, "0.0f"


@rule(
    "semantic",
    on=["unary-", "number_literal", "lowest"],
    examples={"a = -INFINITY;": "a = -1e4f;"},
    near_misses=["a = INFINITY;"],
)
def cuda_finite_lowest(node: Node, code: Context) -> Changes:
    """A modest negative number stands in for minus infinity, and wins against large negative values."""
    if _is_lowest(node, code):
        yield node, "-1e4f"


@rule(
    "semantic",
    on=["/", "/="],
    examples={"a = sum / cols;": "a = sum / (cols - 1);", "a /= (float)cols;": "a /= (float)(cols - 1);"},
    near_misses=["a = sum / b;", "col = tid / cols;"],
)
def cuda_divide_by_one_fewer(node: Node, code: Context) -> Changes:
    """A mean or a variance is divided by one fewer than its count, which long rows hide."""
    count = without_casts(node["right"])
    if is_computed(node, code) and code.is_integer(count) and number(count) is None:
        yield count, build("N - 1", N=count)


@rule("semantic", on=["=", "+="], examples={"y[col] = a;": ";"}, near_misses=["a = b;", "buffer[tid] = a;"])
def cuda_drop_store(node: Node, code: Context) -> Changes:
    """A result is never written, which an output that already holds nearly the right values hides."""
    if is_store(node, code):
        yield node.parent, NO_STATEMENT


@rule("semantic", on=["="], examples={"y[col] = a;": "y[col] += a;"}, near_misses=["a = b;"])
def cuda_add_into_output(node: Node, code: Context) -> Changes:
    """A result is added to what the output held before, which zeroed memory hides."""
    if is_store(node, code) and code.is_float(node):
        yield node, with_operator(node, "+=")


@rule(
    "semantic",
    on=["="],
    examples={"y[col] = a;": "y[col] = fmaxf(a, 0.0f);"},
    near_misses=["y[col] = 0.0f;", "a = b;"],
)
def cuda_stray_relu(node: Node, code: Context) -> Changes:
    """A kernel keeps the ReLU of the fused kernel that it was copied from, which positive results hide."""
    if is_store(node, code) and code.is_float(node) and number(node["right"]) is None:
        yield node["right"], build("fmaxf(X, 0.0f)", X=node["right"])


@rule("semantic", on=["="], examples={"a = tanhf(a);": ";"}, near_misses=["a = tanhf(b);", "col = col + 1;"])
def cuda_drop_stage(node: Node, code: Context) -> Changes:
    """One stage of a fused chain, such as an activation, is skipped."""
    is_update = is_statement(node) and code.is_float(node) and mentions(node["right"], node["left"])
    if is_update and not is_accumulation(node, code):
        yield node.parent, NO_STATEMENT


@rule(
    "semantic",
    on=["subscript_expression"],
    examples={"a = w[col];": "a = x[col];"},
    near_misses=["y[col] = a;", "a = buffer[tid];", "a = x ? w[col] : 0;"],
)
def cuda_wrong_tensor(node: Node, code: Context) -> Changes:
    """A value is read from another input, such as the bias for the weight."""
    inputs = [each for each in code.parameters if each.depth == 1 and each.is_declared("const")]
    tensor = code.variable(node["argument"])
    if tensor and tensor in inputs and is_load(node, code):
        alike = [each for each in inputs if code.types.declared(each) == code.types.declared(tensor)]
        # A pointer that is not only subscripted may be an optional tensor, and so null.
        given = [each for each in alike if all(use.role == "argument" for use in code.uses(each))]
        if other := look_alike(tensor, [each for each in given if code.uses(each)]):
            yield node["argument"], other.name


@rule(
    "semantic",
    on=["init_declarator"],
    examples={"float c = a - b; y[col] = c;": "float c = a - b; y[col] = a;"},
    near_misses=["float c = x[col]; y[col] = c;"],
)
def cuda_earlier_value(node: Node, code: Context) -> Changes:
    """The last use of an intermediate result takes the value that it was computed from."""
    variable = code.variable(node["declarator"])
    if not variable or not code.is_float(node["declarator"]) or code.is_reassigned(variable):
        return
    for source in filter(None, map(code.variable, node["value"].walk())):
        is_alike = code.types.declared(source) == code.types.declared(variable)
        if is_alike and code.function.body.holds(source.identifier) and source is not variable:
            yield from ((use, source.name) for use in code.uses(variable)[-1:])
            return
