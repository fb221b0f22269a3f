"""Run a CUDA rule on its example snippets, each placed in a function that declares the names it uses."""

from kernelmut.mutation.cuda.engine import splices_in
from kernelmut.mutation.rule import Rule, Scope

KERNEL = """\
__global__ void kernel(const float* x, const float* w, float* y, int rows, int cols, float scale, float eps) {
    __shared__ float buffer[256], tile[16][16];
    int tid = threadIdx.x, row = blockIdx.x, col = tid;
    float a = x[row], b = w[col], sum = 0.0f;
    if (row >= rows || col >= cols) return;
"""
LAUNCHER = """\
void launch(const float* x, float* y, int rows, int cols) {
"""
_WHOLE = ("__global__", "__device__", "template", "void")


def mutate_snippet(rule: Rule, snippet: str, scope: Scope) -> list[str]:
    """Every mutant that a rule makes of a snippet placed in one scope. A whole function is read as it is."""
    head, tail = (
        ("", "") if snippet.startswith(_WHOLE) else (KERNEL if scope is Scope.KERNEL else LAUNCHER, "\n}")
    )
    return [
        snippet[: splice.start - len(head)] + splice.replacement + snippet[splice.end - len(head) :]
        for splice in splices_in(head + snippet + tail, [rule])
        if splice.start >= len(head)
    ]
