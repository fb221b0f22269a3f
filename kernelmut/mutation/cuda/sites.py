"""Which parts of a CUDA source rules are shown."""

import bisect
import re
from collections.abc import Iterator, Mapping
from functools import cached_property

from kernelmut.mutation.cuda.context import Context
from kernelmut.mutation.cuda.functions import Function, functions_of, macros_of, reached_from_host
from kernelmut.mutation.cuda.launches import launch_expressions
from kernelmut.mutation.cuda.tree import Node, comments_in, names_in, parse
from kernelmut.mutation.cuda.value_types import Definitions
from kernelmut.mutation.lines import line_starts

_SKIP = re.compile(r"(//|/\*)\s*kernelmut:\s*skip\b", re.IGNORECASE)
_NEVER = (
    "template_argument_list",
    "gnu_asm_expression",
    "static_assert_declaration",
    "sizeof_expression",
    "ERROR",
    "preproc_def",
    "preproc_function_def",
    "decltype",
    "alias_declaration",
)
_CHECKS = re.compile(r"printf|\w*(assert|ASSERT|CHECK)\w*")
_WITH_BODY = ("for_statement", "while_statement", "if_statement", "switch_statement")


class Source:
    """One parsed CUDA source."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.root = parse(text)
        self.macros = macros_of(self.root)
        self.functions = functions_of(self.root, self.macros)
        self._line_starts = line_starts(text)

    @property
    def has_kernels(self) -> bool:
        """Whether it defines a device function, or launches a kernel that is defined elsewhere."""
        return any(each.on_device or "<<<" in each.body.text for each in self.functions)

    def live_functions(self, exported: Mapping[str, bool]) -> set[Function]:
        return reached_from_host(self.root, self.functions, self.macros, exported)

    def sites(self, function: Function) -> Iterator[tuple[Node, Context]]:
        """The nodes of a function that rules may edit."""
        if "constexpr" in function.qualifiers or self._runs_on_both(function):
            return
        code = self._contexts[function]
        roots = [function.body] if function.on_device else launch_expressions(code)
        pending = sorted(roots, key=lambda node: -node.start)
        while pending:
            if not _is_off_limits(node := pending.pop()):
                yield node, code
                # Only the declarator itself is shown, since most edits to an array's size do not compile.
                sized = node.type == "array_declarator"
                pending += [node["declarator"]] if sized else reversed(node.children)

    def is_skipped(self, function: Function, start: int, end: int) -> bool:
        """Whether a skip comment is on a line between these offsets, or on the function's first lines."""
        spans = (start, end), (function.node.start, function.body.start)
        return any(
            self._line(first) <= line <= self._line(last) for line in self._skips for first, last in spans
        )

    def _runs_on_both(self, function: Function) -> bool:
        """Whether host code calls a `__host__ __device__` function, so that an edit would change both."""
        return function.on_device and function.on_host and function.name in self._host_names

    def _line(self, offset: int) -> int:
        return bisect.bisect_right(self._line_starts, offset)

    @cached_property
    def _host_names(self) -> set[str]:
        return set[str]().union(*(names_in(each.body.text) for each in self.functions if not each.on_device))

    @cached_property
    def _contexts(self) -> dict[Function, Context]:
        definitions, device_code = Definitions(self.root, self.macros), list[Context]()
        contexts = {function: Context(function, definitions, device_code) for function in self.functions}
        device_code += [code for function, code in contexts.items() if function.on_device]
        return contexts

    @cached_property
    def _skips(self) -> list[int]:
        return [self._line(found.start()) for found in comments_in(self.text) if _SKIP.match(found[0])]


def statement_around(node: Node) -> Node:
    """The statement that a change lies in. For a change in a loop's or a branch's header, only that header.

    An edit's id hashes this text, so a change to a loop's body leaves the ids of edits to its header alone.
    """
    for each in (node, *node.ancestors()):
        if each.type == "compound_statement":
            break
        if each.type in _WITH_BODY or each.type == "do_statement":
            body = each["body"] or each["consequence"]
            if node.end <= body.start:
                return each.part(each.start, each.start + len(each.source[each.start : body.start].rstrip()))
            return each["condition"] if each["condition"].holds(node) else node
        is_statement = each.type.endswith("_statement") or each.type == "declaration"
        if is_statement and each.role != "initializer":
            return each
    return node


def _is_off_limits(node: Node) -> bool:
    if node.type in _NEVER or _CHECKS.fullmatch(node.callee):
        return True
    if node.type in ("declaration", "expression_statement", "return_statement", "condition_clause"):
        is_constant = "constexpr" in node.parent.keywords and node.role == "condition"
        return node.is_broken or is_constant or any(child.text == "constexpr" for child in node.children)
    is_label = node.parent.type == "case_statement" and node.role == "value"
    return is_label or (node.parent.type.startswith("preproc") and node.role in ("condition", "name"))
