"""Parse source for the rules, which expect every grid to be one tuple."""

import ast
from collections.abc import Sequence

import libcst as cst


def parse_for_rules(source: str, launches: Sequence[ast.Call]) -> cst.Module:
    """Parse source with LibCST, and rewrite a launch such as `kernel[a, b]` so that its grid is one tuple."""
    module = cst.parse_module(source)
    # Rebuilding a tree is slow, and few files need it.
    return module.visit(_JoinGrids()) if any(map(_has_bare_grid, launches)) else module


def _has_bare_grid(launch: ast.Call) -> bool:
    match launch.func:
        case ast.Subscript(slice=ast.Tuple(elts=[first, *_]) as grid):
            return (first.lineno, first.col_offset) == (grid.lineno, grid.col_offset)
    return False


class _JoinGrids(cst.CSTTransformer):
    """Turns the grid of `kernel[rows, cols](...)`, which LibCST reads as two indices, into one tuple."""

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.Call:
        launched = updated_node.func
        if not isinstance(launched, cst.Subscript):
            return updated_node
        sizes = [
            cst.Element(each.slice.value, each.comma)
            for each in launched.slice
            if isinstance(each.slice, cst.Index) and each.slice.star is None
        ]
        if len(sizes) < len(launched.slice) or not isinstance(sizes[0].comma, cst.Comma):
            return updated_node
        grid = cst.SubscriptElement(cst.Index(cst.Tuple(sizes, lpar=(), rpar=())))
        return updated_node.with_changes(func=launched.with_changes(slice=[grid]))
