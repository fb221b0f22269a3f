"""Put every edit of an extension's launches into one host build, under a switch that is set at run time.

An edit changes *slots*: the expressions that initialise a local variable, or that a launch is given. Each
slot that some edit changes becomes `variant == 1 ? edited : variant == 2 ? ... : original`.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from tree_sitter import Node

from kernelmut.support.cuda_syntax import text_of, walk
from kernelmut.worker.cuda_backend.splitting import CudaSource, Splice, spliced, tree_of


class LaunchVariants(NamedTuple):
    """A source that has the switch, and the variant that stands for each host code."""

    text: str
    by_host_code: dict[str, int]


@functools.lru_cache(maxsize=16)
def launch_variants(text: str) -> LaunchVariants:
    """The variants of an unmutated CUDA source. It is itself variant 0."""
    from kernelmut.mutation.catalogue import fault_rules, harmless_rewrites
    from kernelmut.mutation.cuda.engine import splices_in

    source = text.encode()
    slots, variants = _slots(source), {CudaSource(text).host_code(): 0}
    frame = _without(source, slots)
    choices: dict[Splice, str] = {}
    for edit in splices_in(text, [*fault_rules(), *harmless_rewrites()]):
        if edit.in_kernel:
            continue
        mutant = text[: edit.start] + edit.replacement + text[edit.end :]
        if _without(mutant.encode(), edited := _slots(mutant.encode())) != frame:
            continue
        number = variants.setdefault(CudaSource(mutant).host_code(), len(variants))
        for slot, new in zip(slots, edited, strict=True):
            if new.text != slot.text:
                cast = f"static_cast<::std::decay_t<decltype(({slot.text}))>>({new.text})"
                choices[slot] = f"{choices.get(slot, '')}::kernelmut::variant == {number} ? {cast} : "
    switches = (slot._replace(text=f"({others}({slot.text}))") for slot, others in choices.items())
    return LaunchVariants(spliced(source, switches).decode(), variants)


def _slots(source: bytes) -> list[Splice]:
    found = [each for node in walk(tree_of(source)) for each in _slots_of(node) if _is_plain(each)]
    return sorted(Splice(each.start_byte, each.end_byte, text_of(each)) for each in found)


def _slots_of(node: Node) -> Iterator[Node]:
    value = node.child_by_field_name("value" if node.type == "init_declarator" else "arguments")
    if node.type == "kernel_call_syntax":
        yield from node.named_children
    elif node.type == "function_declarator" and _is_a_variable(node):
        yield from node.named_children[-1].named_children
    elif value and node.type == "init_declarator":
        yield from value.named_children if value.type in ("argument_list", "initializer_list") else [value]
    elif value and _has_slots(node):
        yield from value.named_children


def _is_a_variable(declarator: Node) -> bool:
    """Whether this is the like of `dim3 grid(rows, cols)`, which has the form of a function's declaration."""
    declaration = declarator.parent
    kind = declaration.child_by_field_name("type") if declaration else None
    return bool(declaration and kind and (declaration.type, text_of(kind)) == ("declaration", "dim3"))


def _has_slots(call: Node) -> bool:
    is_launch = any(each.type == "kernel_call_syntax" for each in call.children)
    return call.type == "call_expression" and (is_launch or text_of(call.children[0]) == "dim3")


def _is_plain(slot: Node) -> bool:
    """Whether this is an expression that holds no other slot."""
    inner = (
        each
        for each in walk(slot)
        if each.type in ("lambda_expression", "compound_statement") or _has_slots(each)
    )
    return slot.type not in ("comment", "initializer_list") and not any(inner)


def _without(source: bytes, slots: list[Splice]) -> bytes:
    return spliced(source, (each._replace(text="_") for each in slots))
