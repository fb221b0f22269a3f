"""Split a CUDA source into its host code, for g++, and its device code, for NVRTC.

Both keep the source's line numbers. Leaving out too much can only cause a compile error, and so a full build.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tree_sitter import Node

from kernelmut.support.cuda_syntax import MACROS, parse, text_of, walk
from kernelmut.worker.cuda_backend.errors import CannotSplit
from kernelmut.worker.cuda_backend.obstacles import DEVICE_SPECIFIER, obstacles_in

_COMMENT_OR_STRING = re.compile(
    rb"""//(?:\\\n|[^\n])*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.S
)
_PRAGMA = re.compile(rb'\b_Pragma\("[^"\n]*"\)')
_NAME = re.compile(r"[A-Za-z_]\w*")
_DEVICE_HEADER = re.compile(
    r"cuda_(?:fp\d+|bf16|pipeline\w*|awbarrier)\.h|mma\.h|math_constants\.h|cuComplex\.h"
    r"|cooperative_groups.*|cuda/.*"
)
_DEVICE_NAMESPACE = re.compile(r"\b(?:std|nvcuda|wmma|cooperative_groups)\b")
_GROUPS = ("translation_unit", "declaration_list", "namespace_definition", "linkage_specification")
_CONDITIONALS = ("preproc_if", "preproc_ifdef", "preproc_else", "preproc_elif", "preproc_elifdef")
_TYPES = ("struct_specifier", "class_specifier", "union_specifier", "enum_specifier")
_NAMED = (*_TYPES, *MACROS, "enumerator", "alias_declaration", "namespace_alias_definition")


class Splice(NamedTuple):
    """Text to put in place of a range of a source's bytes."""

    start: int
    end: int
    text: str


def spliced(source: bytes, splices: Iterable[Splice]) -> bytes:
    """The source with these splices, which must not overlap. Each is padded to keep the line numbers."""
    parts, end = [], 0
    for each in sorted(splices):
        missing = source.count(b"\n", each.start, each.end) - each.text.count("\n")
        parts += [source[end : each.start], each.text.encode(), b"\n" * missing]
        end = each.end
    return b"".join([*parts, source[end:]])


def code_only(source: bytes) -> bytes:
    """The source with spaces in place of its comments and string literals."""
    return _COMMENT_OR_STRING.sub(lambda found: re.sub(rb"[^\n]", b" ", found[0]), source)


def tree_of(source: bytes) -> Node:
    """A source's syntax tree. `_Pragma` counts as space, since the grammar lacks it."""
    return parse(_PRAGMA.sub(lambda found: b" " * len(found[0]), source))


class CudaSource:
    """A parsed `.cu` file. It raises `CannotSplit` if only nvcc can build it."""

    def __init__(self, text: str) -> None:
        self._source = text.encode()
        self._code, self._root = code_only(self._source), tree_of(self._source)
        self._functions = [each for each in walk(self._root) if each.type == "function_definition"]
        if reason := next(obstacles_in(self._root, self._code), None):
            raise CannotSplit(reason)

    def host_code(self) -> str:
        """The source as plain C++, with a stub for each kernel and no body for a device function."""
        splices = []
        for function in self._functions:
            words, body = self._specifiers(function), function.child_by_field_name("body")
            if body and "__global__" in words:
                splices.append(Splice(body.start_byte, body.end_byte, _stub(function)))
            elif body and "__device__" in words and words.isdisjoint(("__host__", "constexpr")):
                initialisers = (each for each in function.children if each.type == "field_initializer_list")
                splices.append(Splice(next(initialisers, body).start_byte, body.end_byte, ";"))
        for kept in (each for each in walk(self._root) if each.type == "preproc_include"):
            # CUB's headers need nvcc, and many sources include them without using them on the host.
            if _header(kept).startswith("cub/"):
                splices.append(_blank(kept))
        return _with_plain_launches(spliced(self._source, _outermost(splices))).decode()

    def device_code(self, kernels: Sequence[str]) -> str:
        """The device functions and what they use. `kernels` are the instances that the host code names."""
        items = list(_items(self._root))
        kept = {each.id for each in items if self._is_on_device(each)}
        pending = [*kernels, *(self._code_of(each) for each in items if each.id in kept)]
        by_name: dict[str, list[Node]] = {}
        for item in items:
            for name in _declared_by(item):
                by_name.setdefault(name, []).append(item)
        while pending:
            used = [each for name in _NAME.findall(pending.pop()) for each in by_name.pop(name, ())]
            kept.update(each.id for each in used)
            pending += map(self._code_of, used)
        splices = [
            _blank(item)
            for item in items
            if item.id not in kept and item.type not in (*MACROS, "preproc_call", "comment", ";")
        ]
        for function in (each for each in walk(self._root) if _declares_a_function(each)):
            words, whole = self._specifiers(function), _with_its_template(function)
            if words.isdisjoint(("__global__", "__device__")) and not _is_defaulted(function):
                # PyTorch lets device code call any constexpr function.
                marked = Splice(function.start_byte, function.start_byte, "__device__ ")
                splices.append(marked if "constexpr" in words else _blank(whole))
        return spliced(self._source, _outermost(splices)).decode()

    def _code_of(self, node: Node) -> str:
        return self._code[node.start_byte : node.end_byte].decode()

    def _specifiers(self, function: Node) -> set[str]:
        declarator = _function_declarator(function) or function.child_by_field_name("declarator") or function
        return set(_NAME.findall(self._code[function.start_byte : declarator.start_byte].decode()))

    def _is_on_device(self, item: Node) -> bool:
        if item.type == "preproc_include":
            return bool(_DEVICE_HEADER.fullmatch(_header(item)))
        return bool(
            (_DEVICE_NAMESPACE if item.type == "using_declaration" else DEVICE_SPECIFIER).search(
                self._code_of(item)
            )
        )


def keeps_state(text: str) -> bool:
    """Whether a source has a variable on the host that may change, and that outlives a call."""
    for node in walk(tree_of(text.encode())):
        if node.type == "declaration" and not _declares_a_function(node):
            words = set(_NAME.findall(text_of(node).partition("=")[0]))
            lasts = "static" in words or not _is_in_a_body(node)
            is_fixed = "constexpr" in words or ("const" in words and words.isdisjoint(("Tensor", "auto")))
            if lasts and not is_fixed and not DEVICE_SPECIFIER.search(" ".join(words)):
                return True
    return False


def _items(group: Node) -> Iterator[Node]:
    """The declarations and directives that stand outside any function or class."""
    heads = [group.child_by_field_name(field) for field in ("name", "condition", "value")]
    for child in group.named_children:
        if child.type in (*_GROUPS, *_CONDITIONALS):
            is_one_function = child.type == "linkage_specification" and not text_of(child).endswith("}")
            body = child.child_by_field_name("body")
            is_one_function |= body is not None and body.type == "function_definition"
            yield from [child] if is_one_function else _items(child)
        elif child not in heads:
            yield child


def _declared_by(item: Node) -> Iterator[str]:
    """The names that an item declares, and perhaps some of its members' names."""
    pending = [item]
    while pending:
        node = pending.pop()
        named = [node.child_by_field_name("name")] if node.type in _NAMED else []
        for each in (*named, *node.children_by_field_name("declarator")):
            yield from _NAME.findall(text_of(each))[:1] if each else ()
            if each and each.type == "qualified_identifier":
                yield _NAME.findall(text_of(each))[-1]
        if node.type not in ("compound_statement", "parameter_list", "field_declaration_list"):
            pending += (each for each in node.named_children if each.type != "template_parameter_list")


def _function_declarator(node: Node) -> Node | None:
    inner = node.child_by_field_name("declarator")
    while inner and inner.type in ("pointer_declarator", "reference_declarator", "attributed_declarator"):
        inner = inner.child_by_field_name("declarator") or inner.named_children[-1]
    return inner if inner and inner.type == "function_declarator" else None


def _declares_a_function(node: Node) -> bool:
    if node.type == "function_definition":
        return True
    is_declared = node.type in ("declaration", "field_declaration") and node.parent is not None
    inner = _function_declarator(node) if is_declared else None
    name = inner and inner.child_by_field_name("declarator")
    # In a function's body, `T x(y)` is a variable. `T (*f)(U)` is one anywhere.
    return bool(name and name.type != "parenthesized_declarator" and not _is_in_a_body(node))


def _is_in_a_body(node: Node) -> bool:
    return node.parent is not None and (
        node.parent.type == "compound_statement" or _is_in_a_body(node.parent)
    )


def _is_defaulted(function: Node) -> bool:
    return any(each.type in ("default_method_clause", "delete_method_clause") for each in function.children)


def _with_its_template(node: Node) -> Node:
    parent = node.parent
    is_wrapped = parent and parent.type in ("template_declaration", "linkage_specification")
    return _with_its_template(parent) if parent and is_wrapped else node


def _header(include: Node) -> str:
    return text_of(include.named_children[0]).strip('<>"')


def _blank(node: Node) -> Splice:
    return Splice(node.start_byte, node.end_byte, "")


def _outermost(splices: Iterable[Splice]) -> Iterator[Splice]:
    end = 0
    for each in sorted(splices, key=lambda each: (each.start, -each.end)):
        if each.start >= end:
            end = each.end
            yield each


def _stub(kernel: Node) -> str:
    """A body that launches the kernel's device code with the stub's own arguments."""
    declarator = _function_declarator(kernel)
    name, parameters = (
        declarator and declarator.child_by_field_name(f) for f in ("declarator", "parameters")
    )
    if not (name and parameters):
        raise CannotSplit("a kernel's declaration is not understood")
    instance = text_of(name)
    template = kernel.parent and kernel.parent.child_by_field_name("parameters")
    if template and (arguments := _names_of(template)):
        instance += f"<{', '.join(arguments)}>"
    if "&" in code_only(text_of(parameters).encode()).decode():
        raise CannotSplit("a kernel takes a reference")
    return f"{{ ::kernelmut::launch<&{instance}>({', '.join(_names_of(parameters))}); }}"


def _names_of(parameters: Node) -> list[str]:
    names = []
    for parameter in parameters.named_children:
        if parameter.type == "comment" or text_of(parameter) == "void":
            continue
        declarator = parameter.child_by_field_name("declarator") or parameter.child_by_field_name("name")
        is_a_type = "type_parameter" in parameter.type
        wanted = "type_identifier" if is_a_type else "identifier"
        found = (each for each in walk(declarator or parameter) if each.type == wanted)
        if not (name := next(found, None)) or not (declarator or is_a_type):
            raise CannotSplit("a kernel has a parameter with no name")
        names.append(text_of(name) + "..." * parameter.type.startswith("variadic"))
    return names


def _with_plain_launches(source: bytes) -> bytes:
    """The source with `configure(...) ? (void)0 : kernel(...)` for each launch, in macros too."""
    code, splices = code_only(source), []
    for launch in re.finditer(rb"<<<(.*?)>>>(?!>)", code, re.DOTALL):
        start = _start_of_callee(code, launch.start())
        sizes, callee = source[launch.start(1) : launch.end(1)], source[start : launch.start()]
        text = f"::kernelmut::configure({sizes.decode()}) ? (void)0 : {callee.decode()}"
        splices.append(Splice(start, launch.end(), text))
    return spliced(source, splices)


def _start_of_callee(code: bytes, end: int) -> int:
    """Where the name that ends before `end` starts, with its scopes and template arguments."""
    at = len(code[:end].rstrip(b" \t\r\n\\"))
    depth = 0
    while at and (depth or code[at - 1 : at] in b">)"):
        at -= 1
        depth += (code[at] in b">)") - (code[at] in b"<(")
        if not depth:
            break
    name = re.search(rb"(?:(?:::)?\w+\s*(?:::|##)\s*)*\w*\s*\Z", code[max(0, at - 200) : at])
    return at - len(name[0]) if name else at
