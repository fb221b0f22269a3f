from pathlib import Path

import libcst as cst
import pytest
from libcst.metadata import MetadataWrapper, PositionProvider

from kernelmut.mutation.python.spans import Spans, code_of
from kernelmut.mutation.python.tree import walk

AWKWARD = '''\
@decorated
def f(a, *, b: int = (1)):  # é
\tx = (a +
\t     b); y = a \\
\t  * """two
lines""" f"{a!r:>{b}}"
\tif (z := [i for i in x if not(i)]): pass
\telse:
\t\treturn lambda: -x[1:, ...]
'''
SOFTMAX = (Path(__file__).parents[1] / "substrates" / "softmax.py").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "source",
    [SOFTMAX, AWKWARD, AWKWARD.rstrip(), AWKWARD.replace("\n", "\r\n")],
    ids=["softmax", "awkward", "no last newline", "crlf"],
)
def test_spans_are_those_of_libcst(source):
    module = cst.parse_module(source)
    expected = MetadataWrapper(module, unsafe_skip_copy=True).resolve(PositionProvider)
    spans = Spans(module)
    for node in walk(module):
        start, end = expected[node].start, expected[node].end
        assert (spans.start(node), spans.end(node)) == ((start.line, start.column), (end.line, end.column))


@pytest.mark.parametrize("source", [AWKWARD, AWKWARD.replace("\n", "\r\n")], ids=["awkward", "crlf"])
def test_code_is_printed_as_libcst_prints_it(source):
    module = cst.parse_module(source)
    for node in walk(module):
        assert code_of(node, module) == module.code_for_node(node)
