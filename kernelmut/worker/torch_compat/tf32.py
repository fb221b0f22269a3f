"""Read, set and restore PyTorch's TF32 switches.

PyTorch has two interfaces for them: `allow_tf32` with `set_float32_matmul_precision`, and the tree of
`fp32_precision` settings. The older one's getters raise once a program has used the newer one.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

# Each setting is a (backend, operator) pair, listed after those that it inherits from. The private setter is
# used since `torch.backends` cannot set them all: its `mkldnn.fp32_precision` writes to the root.
_SETTINGS = (
    ("generic", "all"),
    *((backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
)
_read, _write = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter


class Tf32Switches(NamedTuple):
    """The state of both interfaces."""

    matmul_precision: str
    cudnn_allows_tf32: bool
    fp32_precisions: tuple[str, ...]

    @classmethod
    def current(cls) -> "Tf32Switches":
        # A getter returns the inherited value, and the older getters raise if the interfaces disagree. So
        # clear each setting after reading it, and restore them all at the end.
        precisions = []
        for setting, effective in [(setting, _read(*setting)) for setting in _SETTINGS]:
            # In newer PyTorch, cuDNN's default reads as TF32 but is overridden by a parent's setting. If
            # clearing the parents changed the value, it was inherited, so record "none".
            precisions.append(effective if _read(*setting) == effective else "none")
            _write(*setting, "none")
        try:
            cudnn_allows_tf32 = torch.backends.cudnn.allow_tf32
        except RuntimeError:
            cudnn_allows_tf32 = True
        switches = cls(torch.get_float32_matmul_precision(), cudnn_allows_tf32, tuple(precisions))
        switches.restore()
        return switches

    def restore(self) -> None:
        torch.set_float32_matmul_precision(self.matmul_precision)
        torch.backends.cudnn.allow_tf32 = self.cudnn_allows_tf32
        for setting, precision in zip(_SETTINGS, self.fp32_precisions, strict=True):
            _write(*setting, precision)


def tf32_allowed() -> tuple[bool, bool]:
    """Whether cuDNN may use TF32, and whether matmuls may, whichever interface said so."""
    return "tf32" in (_read("cuda", "conv"), _read("cuda", "rnn")), _read("cuda", "matmul") == "tf32"


def set_tf32(in_cudnn: bool, in_matmuls: bool) -> None:
    """Set both interfaces so that they agree. The CPU's operators get full precision."""
    for setting in _SETTINGS:
        _write(*setting, "none")
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = in_cudnn, in_matmuls


@contextlib.contextmanager
def allowing_tf32(in_cudnn: bool, in_matmuls: bool) -> Iterator[None]:
    """`set_tf32` for a block. Afterwards every switch is as it was, whatever the block has set."""
    before = Tf32Switches.current()
    set_tf32(in_cudnn, in_matmuls)
    try:
        yield
    finally:
        before.restore()
