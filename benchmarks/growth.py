"""Does ten times the input cost about ten times, whichever way it grows?

Usage: python -m benchmarks.growth [SHAPE...] [--repeats N]

Each cost is CPU time inside one process, since start-up would hide the growth.
"""

import argparse
import contextlib
import gc
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.synthetic import kernel_file
from kernelmut import api
from kernelmut.errors import InputError
from kernelmut.spec.protocols.lookup import find_checkers
from kernelmut.spec.protocols.suite import shipped_suites

MOST_GROWTH = 15
Work = Callable[[], object]

_IMPORTS = "import torch\nimport triton\nimport triton.language as tl\n\n"
_KERNEL = """\
@triton.jit
def kernel{n}(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x0 = tl.load(x_ptr + at, mask=at < n)
{body}    tl.store(y_ptr + at, x{last}, mask=at < n)

"""
_STEP = """\
    x{next} = tl.load(x_ptr + at + {n} * n, mask=at < n, other=0.0)
    for i in range(0, n, BLOCK):
        x{next} += tl.exp(x{n} - tl.max(x{n}, axis=0))
    if n > {n}:
        x{next} = x{next} * x{n}
"""
_FUNCTION = """\
class Function{n}(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = torch.empty_like(x)
        kernel{n}[(triton.cdiv(x.numel(), 64),)](x, y, x.numel(), BLOCK=64)
        ctx.save_for_backward(x)
        return y

"""


def _kernel(name: object = "", body: str = "", last: int = 0) -> str:
    return _KERNEL.format(n=name, body=body, last=last)


def _mutating(folder: Path, source: str) -> Work:
    (folder / "kernels.py").write_text(source, encoding="utf-8")
    return lambda: api.mutate(folder / "kernels.py")


def lines_in_a_file(folder: Path, size: int) -> Work:
    return _mutating(folder, kernel_file(size))


def launchers_in_a_file(folder: Path, size: int) -> Work:
    return _mutating(folder, _IMPORTS + "".join(_kernel(n) + _FUNCTION.format(n=n) for n in range(size)))


def loops_in_a_kernel(folder: Path, size: int) -> Work:
    body = "".join(_STEP.format(n=n, next=n + 1) for n in range(size))
    return _mutating(folder, _IMPORTS + _kernel(body=body, last=size))


def repeats_of_a_statement(folder: Path, size: int) -> Work:
    return _mutating(folder, _IMPORTS + _kernel(body="    x0 = x0 * x0 + 1.0\n" * size))


def configs_of_a_tuner(folder: Path, size: int) -> Work:
    configs = "".join(
        f'    triton.Config({{"BLOCK": {16 << n % 6}}}, num_stages={n}),\n' for n in range(size)
    )
    return _mutating(folder, f'{_IMPORTS}@triton.autotune(configs=[\n{configs}], key=["n"])\n{_kernel()}')


def copies_of_a_file(folder: Path, size: int) -> Work:
    for n in range(size):
        (folder / f"copy_{n}.py").write_text(_IMPORTS + _kernel(), encoding="utf-8")
    return lambda: api.mutate(folder)


def _protocol(folder: Path, size: int, ending: str = "") -> Work:
    exception = '[[exceptions]]\nsubstrates = ["kernel_{0}"]\ncomparison = {{atol = {0}e-6}}\n'
    text = 'extends = "kernelbench-official"\n' + "".join(map(exception.format, range(size))) + ending
    (folder / "protocol.toml").write_text(text, encoding="utf-8")
    return lambda: find_checkers([folder / "protocol.toml"])


def exceptions_in_a_protocol(folder: Path, size: int) -> Work:
    return _protocol(folder, size)


def lines_before_a_mistake(folder: Path, size: int) -> Work:
    read = _protocol(folder, size // 3, ending="misspelt = 1\n")

    def refuse() -> None:
        with contextlib.suppress(InputError):
            read()
            raise AssertionError("the mistake went unnoticed")

    return refuse


def problems_in_a_suite(folder: Path, size: int) -> Work:
    suite = json.loads(shipped_suites()["budget-3"].read_bytes())
    suite["problems"] = dict.fromkeys(map(str, range(size)), suite["problems"]["L1/23"])
    (folder / "suite.json").write_text(json.dumps(suite), encoding="utf-8")
    return lambda: find_checkers([folder / "suite.json"])


class Shape(NamedTuple):
    prepare: Callable[[Path, int], Work]
    small: int


SHAPES = {
    shape.prepare.__name__.replace("_", "-"): shape
    for shape in (
        Shape(lines_in_a_file, 600),
        Shape(launchers_in_a_file, 30),
        Shape(loops_in_a_kernel, 20),
        Shape(repeats_of_a_statement, 100),
        Shape(configs_of_a_tuner, 20),
        Shape(copies_of_a_file, 30),
        Shape(exceptions_in_a_protocol, 200),
        Shape(lines_before_a_mistake, 150),
        Shape(problems_in_a_suite, 500),
    )
}


def cpu_seconds(shape: Shape, size: int, repeats: int) -> float:
    """The least of several tries, which leaves out what only the first one loads."""
    costs = []
    with tempfile.TemporaryDirectory() as folder:
        work = shape.prepare(Path(folder), size)
        for _ in range(repeats):
            gc.collect()
            started = time.process_time()
            work()
            costs.append(time.process_time() - started)
    return min(costs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(SHAPES))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    # As the command line sets it.
    gc.set_threshold(1_000_000)
    worst = 0.0
    for name in options.shapes or SHAPES:
        shape = SHAPES[name]
        small = cpu_seconds(shape, shape.small, options.repeats + 1)
        large = cpu_seconds(shape, 10 * shape.small, options.repeats)
        worst = max(worst, large / small)
        sizes = f"{shape.small:>5,}: {small:.3f} s {10 * shape.small:>7,}: {large:.3f} s"
        print(f"{name:<26}{sizes} {large / small:>6.1f} times", flush=True)
    return worst > MOST_GROWTH


if __name__ == "__main__":
    sys.exit(main())
