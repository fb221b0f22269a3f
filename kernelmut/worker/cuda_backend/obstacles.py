"""Find what a CUDA source does that would compile in parts, but not mean what it means to nvcc."""

import functools
import re
from collections.abc import Iterator

from tree_sitter import Node

from kernelmut.support.cuda_syntax import MACROS, text_of, walk
from kernelmut.worker.cuda_backend.tools import toolkit

DEVICE_SPECIFIER = re.compile(r"\b__(?:global|device|constant|shared)__\b")
_NEEDS_NVCC = re.compile(
    r"\b(?:cuda(?:Func[A-Z]|Launch|Occupancy|GetKernel|GetFunc|GraphAdd)\w*|cuda\w*Symbol\w*"
    r"|thrust\b|__CUDACC\w*|__NVCC__|__managed__)"
)
_CONDITION = re.compile(r"^[ \t]*#[ \t]*(?:if|ifdef|ifndef|elif)\b(.*)", re.MULTILINE)
_SAME_IN_ALL_PARTS = {"defined", "__CUDA_ARCH__", "__cplusplus"}
_BUILT_IN_HEADERS = ("crt/math_functions.h", "crt/device_functions.h", "device_atomic_functions.h")
_BUILT_IN = re.compile(r"^(?:extern|__\w+__|static|inline)\b[^;(){}]*?\b(\w+)\((?!\()", re.MULTILINE)
_BY_REFERENCE = re.compile(r"std::(?:min|max|clamp)\b")
_OUTSIDE_FUNCTIONS = re.compile(r"translation_unit|declaration_list|preproc_\w+")


def obstacles_in(root: Node, code: bytes) -> Iterator[str]:
    """The reasons why a source needs a full build. `code` is its text without comments and strings."""

    def code_of(node: Node) -> str:
        return code[node.start_byte : node.end_byte].decode()

    yield from (f"it uses {name}" for name in _NEEDS_NVCC.findall(code.decode()))
    if root.has_error:
        yield "its source does not parse without the preprocessor"
    nodes = list(walk(root))
    macros = [each for each in nodes if each.type in MACROS]
    yield from ("a macro declares device code" for each in macros if DEVICE_SPECIFIER.search(code_of(each)))
    known = {*_SAME_IN_ALL_PARTS, *(text_of(each.named_children[0]) for each in macros)}
    for condition in _CONDITION.findall(code.decode()):
        # The device code is compiled without the headers that may define such a macro.
        unknown = (name for name in re.findall(r"\b[A-Za-z_]\w*", condition) if name not in known)
        yield from (f"it tests the macro {name}" for name in unknown)

    outer = [each for each in nodes if each.parent and _OUTSIDE_FUNCTIONS.fullmatch(each.parent.type)]
    variables = [
        each for each in outer if each.type == "declaration" and not DEVICE_SPECIFIER.search(code_of(each))
    ]
    for function in (each for each in nodes if each.type == "function_definition"):
        declarator, body = map(function.child_by_field_name, ("declarator", "body"))
        if (
            declarator
            and body
            and DEVICE_SPECIFIER.search(code[function.start_byte : body.start_byte].decode())
        ):
            if (name := _first_name(declarator)) in _built_in_names():
                yield f"it defines {name}, which CUDA has too"
            yield from (f"device code needs the address of {name}" for name in _addressed(body, variables))


def _addressed(body: Node, variables: list[Node]) -> Iterator[str]:
    """The host's variables of which a device function uses more than a value. Only NVRTC allows that."""
    names = {_first_name(each) for own in variables for each in own.children_by_field_name("declarator")}
    for use in (each for each in walk(body) if each.type == "identifier" and text_of(each) in names):
        parent = use.parent or use
        is_a_part = parent.type in ("subscript_expression", "field_expression", "pointer_expression")
        callee = parent.prev_named_sibling if parent.type == "argument_list" else None
        if (is_a_part and parent.named_children[0] == use) or (
            callee and _BY_REFERENCE.match(text_of(callee))
        ):
            yield text_of(use)


def _first_name(declarator: Node) -> str:
    return next((text_of(each) for each in walk(declarator) if each.type.endswith("identifier")), "")


@functools.cache
def _built_in_names() -> set[str]:
    """The device functions that nvcc declares. NVRTC lets a source define them again, and nvcc does not."""
    folder = toolkit().includes[0]
    return {name for each in _BUILT_IN_HEADERS for name in _BUILT_IN.findall((folder / each).read_text())}
