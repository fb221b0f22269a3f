"""Slips in a formula on float values."""

from kernelmut.mutation.cuda.context import Context, is_written
from kernelmut.mutation.cuda.expressions import Changes, build, match, number, swapped, with_operator
from kernelmut.mutation.cuda.numbers import float_literal, is_epsilon, is_extreme
from kernelmut.mutation.cuda.patterns import (
    FUSED,
    NO_STATEMENT,
    both_widths,
    is_accumulation,
    is_computed,
    is_statement,
    without_casts,
)
from kernelmut.mutation.cuda.tree import Node
from kernelmut.mutation.rule import rule

_OTHER_UPDATE = {"+=": "-=", "-=": "+=", "*=": "/=", "/=": "*="}


@rule(
    "arithmetic",
    on=["+", "-"],
    examples={"a = a + b;": "a = a - b;", "a = 1 - b;": "a = 1 + b;"},
    near_misses=["col = col + 1;"],
)
def cuda_swap_add_subtract(node: Node, code: Context) -> Changes:
    """One term of a formula has the wrong sign."""
    if is_computed(node, code):
        yield node, with_operator(node, "-" if node.op == "+" else "+")


@rule(
    "arithmetic",
    on=["*"],
    examples={"a = a * b;": "a = a + b;", "a = b / (a * b);": "a = b / (a + b);"},
    near_misses=["col = row * cols;"],
)
def cuda_add_for_multiply(node: Node, code: Context) -> Changes:
    """Two values are added where their product was meant."""
    if is_computed(node, code) and node.parent.op != "*":
        yield node, with_operator(node, "+")


@rule(
    "arithmetic", on=["/"], examples={"a = sum / cols;": "a = sum * cols;"}, near_misses=["row = tid / cols;"]
)
def cuda_multiply_for_divide(node: Node, code: Context) -> Changes:
    """A value is multiplied by its divisor, as if that were already the reciprocal."""
    if is_computed(node, code):
        yield node, with_operator(node, "*")


@rule(
    "arithmetic",
    on=["-", "/"],
    examples={"a = a - b;": "a = b - a;", "a = a / (b + 1);": "a = (b + 1) / a;"},
    near_misses=["a = a + b;", "a = 1.0f / b;"],
)
def cuda_swap_operands(node: Node, code: Context) -> Changes:
    """The two sides of a difference or a quotient are written in the wrong order."""
    if is_computed(node, code) and not match(node, "1 / X"):
        yield swapped(node["left"], node["right"])


@rule(
    "arithmetic",
    on=["+", "-"],
    examples={"a = a * scale + b;": "a = a * scale;", "a = 1.0f + b;": "a = b;"},
    near_misses=["col = col + row;", "a = b + eps;"],
)
def cuda_drop_term(node: Node, code: Context) -> Changes:
    """A term such as a bias or a mean is left out, which small values of it hide."""
    if is_computed(node, code) and not is_epsilon(node["right"]):
        is_constant = number(node["left"]) is not None and node.op == "+"
        yield node, node["right" if is_constant else "left"]


@rule(
    "arithmetic",
    on=["*"],
    examples={"a = b * scale;": "a = b;", "a = 0.5f * b;": "a = b;"},
    near_misses=["col = row * cols;", "a = b * b;"],
)
def cuda_drop_factor(node: Node, code: Context) -> Changes:
    """A scale or a weight is never applied, which a factor near one hides."""
    if is_computed(node, code) and not match(node, "X * X"):
        is_constant = number(node["left"]) is not None or not code.is_float(node["left"])
        yield node, node["right" if is_constant else "left"]


@rule("arithmetic", on=["/"], examples={"a = sum / cols;": "a = sum;"}, near_misses=["row = tid / cols;"])
def cuda_drop_divisor(node: Node, code: Context) -> Changes:
    """A result is left unnormalised."""
    if is_computed(node, code):
        yield node, node["left"]


@rule(
    "arithmetic",
    on=["*", *both_widths("pow")],
    examples={"sum += a * a;": "sum += a;", "a = powf(b, 2.0f);": "a = b;"},
    near_misses=["sum += a * b;"],
)
def cuda_drop_square(node: Node, code: Context) -> Changes:
    """A value is used where its square was meant, which zeros and ones hide."""
    if is_computed(node, code) and (found := match(node, "X * X", "powf(X, 2)", "pow(X, 2)")):
        yield node, found["X"]


@rule(
    "arithmetic",
    on=["unary-"],
    examples={"a = expf(-b);": "a = expf(b);"},
    near_misses=["a = -INFINITY;", "col = -row;"],
)
def cuda_drop_negation(node: Node, code: Context) -> Changes:
    """A leading minus sign is lost."""
    if is_computed(node, code) and not is_extreme(node["argument"]):
        yield node, node["argument"]


@rule(
    "arithmetic",
    on=["+="],
    examples={"for (int i = 0; i < cols; ++i) sum += x[i];": "for (int i = 0; i < cols; ++i) sum = x[i];"},
    near_misses=["for (int i = 0; i < cols; ++i) col += i;", "sum += a;"],
)
def cuda_overwrite_accumulator(node: Node, code: Context) -> Changes:
    """Each pass of a loop replaces the running sum, which a loop of one pass hides."""
    if is_accumulation(node, code):
        yield node, with_operator(node, "=")


@rule(
    "arithmetic",
    on=_OTHER_UPDATE,
    examples={"sum += a;": "sum -= a;", "a /= b;": "a *= b;"},
    near_misses=["col += cols;"],
)
def cuda_invert_update(node: Node, code: Context) -> Changes:
    """A compound assignment applies the inverse of the operation that was meant."""
    if is_computed(node, code):
        yield node, with_operator(node, _OTHER_UPDATE[node.op])


@rule(
    "arithmetic",
    on=_OTHER_UPDATE,
    examples={"sum += w[row];": ";", "sum *= scale;": ";"},
    near_misses=["col += cols;", "for (int i = 0; i < cols; ++i) sum += x[i];"],
)
def cuda_drop_update(node: Node, code: Context) -> Changes:
    """One step of a fused computation, such as adding the bias or rescaling a sum, is missing."""
    is_sum = node.op == "+=" and is_accumulation(node, code)
    if is_computed(node, code) and is_statement(node) and not is_sum:
        yield node.parent, NO_STATEMENT


@rule(
    "arithmetic",
    on=["number_literal"],
    examples={"a = 0.5f * b;": "a = 0.55f * b;", "a = b / 6.0;": "a = b / 6.6;"},
    near_misses=["a = 0.0f;", "a = b + 1e-5f;", "col = 2 * col;"],
)
def cuda_wrong_constant(node: Node, code: Context) -> Changes:
    """A constant of a formula is misremembered by a tenth."""
    value = number(node)
    if value and is_computed(node, code) and not is_epsilon(node) and not is_extreme(node):
        yield node, float_literal(value * 1.1, like=node)


@rule(
    "arithmetic",
    on=["*", "/"],
    examples={"a = (a - b) * scale;": "a = a - b * scale;", "a = a / (1 + b);": "a = a / 1 + b;"},
    near_misses=["a = (a * b) * scale;"],
)
def cuda_drop_parentheses(node: Node, code: Context) -> Changes:
    """A sum loses its parentheses, so a factor applies to one term only."""
    for side in (node["left"], node["right"]):
        if is_computed(node, code) and side.bare is not side and side.bare.op in ("+", "-"):
            yield side, side.bare.text


@rule(
    "arithmetic",
    on=["/"],
    examples={
        "a = 1.0f / cols;": "a = (float)(1 / cols);",
        "a = (float)col / cols;": "a = (float)(col / cols);",
    },
    near_misses=["a = sum / cols;"],
)
def cuda_integer_division(node: Node, code: Context) -> Changes:
    """Two integers are divided before the conversion to float, so the fraction is lost."""
    dividend, divisor = without_casts(node["left"]), without_casts(node["right"])
    if is_computed(node, code) and code.is_integer(divisor):
        if number(dividend) == 1:
            yield node, build("(float)(1 / B)", B=divisor)
        elif code.is_integer(dividend):
            yield node, build("(float)(A / B)", A=dividend, B=divisor)


@rule(
    "arithmetic",
    on=FUSED,
    examples={"sum = fmaf(a, b, sum);": "sum = fmaf(a, sum, b);"},
    near_misses=["sum = a * b + sum;"],
)
def cuda_misorder_fma(node: Node, code: Context) -> Changes:
    """A fused multiply-add is given its addend as a factor."""
    if len(node.arguments) == 3:
        yield swapped(*node.arguments[1:])


@rule(
    "arithmetic",
    on=["init_declarator"],
    examples={"float total = 0.0f; total += a;": "float total = 1.0f; total += a;"},
    near_misses=["float total = 0.0f; total = a;", "int count = 0; count += col;"],
)
def cuda_nonzero_accumulator(node: Node, code: Context) -> Changes:
    """A sum starts from one, as a product would. A long sum and a relative tolerance hide it."""
    variable = code.variable(node["declarator"])
    if variable and code.is_float(node["declarator"]) and number(node["value"]) == 0:
        is_sum = any(use.user.op == "+=" and is_written(use) for use in code.uses(variable))
        if is_sum:
            yield node["value"], "1.0f"
