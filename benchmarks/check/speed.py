"""Every tenth problem of KernelBench's level 1, with our substrate for it as a `ModelNew`."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.check.items import Item, write_item
from benchmarks.check.upstream import Revision, needed_by
from kernelmut.spec.targets.target import resolve

KERNELBENCH = "423217d9fda91e0c2d67e4a43bf62f96f6d104f1"

_MODEL = """

class ModelNew(torch.nn.Module):
    def __init__(self, *arguments):
        super().__init__()
        self.layer = {layer}

    def forward(self, *inputs):
        return {launcher}(*inputs, {rest})
"""
# By problem: the layer that holds the weights, and what the launcher takes after the inputs.
_CALLS = {
    10: ("None", ""),
    20: ("None", "negative_slope=0.01"),
    30: ("None", ""),
    40: ("torch.nn.LayerNorm(*arguments)", "self.layer.weight, self.layer.bias, eps=self.layer.eps"),
    50: ("torch.nn.Conv2d(3, 96, 11)", "self.layer.weight, self.layer.bias, stride=4, padding=2"),
    60: ("torch.nn.Conv3d(*arguments, bias=False)", "self.layer.weight"),
    70: ("torch.nn.ConvTranspose3d(*arguments, bias=False)", "self.layer.weight"),
    80: (
        "torch.nn.Conv2d(*arguments, bias=False)",
        "self.layer.weight, padding_h=self.layer.padding[0], padding_w=self.layer.padding[1], "
        "dilation_h=self.layer.dilation[0], dilation_w=self.layer.dilation[1]",
    ),
    90: ("None", ""),
    100: ("None", ""),
}


def timed(checkouts: Path, inputs: Path) -> Iterator[Item]:
    revision = Revision(checkouts / "KernelBench", KERNELBENCH)
    for number in _CALLS:
        [path] = (path for path in revision.files if path.startswith(f"KernelBench/level1/{number}_"))
        files = {"problem.py": revision.read(path), "candidate.py": candidate_source(number)}
        yield write_item(inputs, "speed", f"L1/{number}", "pass", files, "candidate.py", Path(path).stem)


def candidate_source(number: int) -> str:
    [target] = resolve([f"L1/{number}"])
    launcher, (layer, rest) = target.substrate.launcher, _CALLS[number]
    return needed_by(target.source, launcher) + _MODEL.format(layer=layer, launcher=launcher, rest=rest)
