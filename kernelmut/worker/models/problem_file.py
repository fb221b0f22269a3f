"""Import a file in KernelBench's format, and let a probe replace the random draws of its inputs."""

import contextlib
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from kernelmut.errors import BaselineError
from kernelmut.spec.targets.lowered_model import Draw
from kernelmut.spec.targets.model_files import ENTRY_POINTS
from kernelmut.worker.models.bounds import CheckingBounds
from kernelmut.worker.programs.neighbours import forget_neighbours, import_from
from kernelmut.worker.torch_compat.trees import tree_map_only

WEIGHTS_SEED = 42
"""The seed with which KernelBench builds both models."""
_MODULE_NAME = "kernelmut_model"
_aten = torch.ops.aten


class ProblemFile:
    """An imported problem file, which builds its model and draws its inputs."""

    def __init__(self, path: Path) -> None:
        """Import the file, which runs its code."""
        self.path = path
        self._module = types.ModuleType(_MODULE_NAME)
        self._module.__file__ = str(path)
        # Unload even the modules of this same folder, since the previous model may have left state in them.
        forget_neighbours()
        import_from(path.parent)
        sys.modules[_MODULE_NAME] = self._module
        exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(self._module))
        for name in ENTRY_POINTS:
            if not callable(getattr(self._module, name, None)):
                raise BaselineError(f"it does not define {name}")

    def model(self, seed: int, device: torch.device) -> torch.nn.Module:
        """Build the model with KernelBench's seeding, but on the device, where drawing is faster."""
        with device:
            torch.manual_seed(seed)
            arguments = self._module.get_init_inputs()
            torch.manual_seed(seed)
            model: torch.nn.Module = self._module.Model(*arguments)
        return model.to(device).requires_grad_(False)

    def arguments(
        self,
        seed: int,
        device: torch.device,
        supply: Callable[[Draw], torch.Tensor] | None = None,
        get_inputs: Callable[[], Any] | None = None,
    ) -> list[Any]:
        """Call the file's `get_inputs`, or the one given, and return the result on the device.

        If `supply` is given, it provides the result of each `rand`, `randn` and `randint` call.
        """
        torch.manual_seed(seed)
        with device, self.supplying(supply) if supply else contextlib.nullcontext():
            arguments = list((get_inputs or self._module.get_inputs)())
        return list(tree_map_only(torch.Tensor, lambda x: x.to(device), arguments))

    def supplying(self, supply: Callable[[Draw], torch.Tensor]) -> "Supplying":
        """The dispatch mode in which `supply` provides the random draws."""
        return Supplying(supply)


class Supplying(CheckingBounds):
    """Replaces random draws. It checks bounds too, since `get_inputs` may not expect the supplied values."""

    def __init__(self, supply: Callable[[Draw], torch.Tensor]) -> None:
        super().__init__()
        self._supply = supply

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (_aten.rand.default, _aten.randn.default):
            drawn = self._supply(Draw("uniform" if func == _aten.rand.default else "normal", args[0]))
        elif func in (_aten.randint.default, _aten.randint.low):
            low = args[0] if func == _aten.randint.low else 0
            drawn = self._supply(Draw("integers", args[-1], args[-2] - low)) + low
        else:
            return super().__torch_dispatch__(func, types, args, kwargs)
        dtype = kwargs.get("dtype") or drawn.dtype
        if dtype.is_complex:
            drawn = torch.complex(drawn, drawn.roll(drawn.numel() // 2 + 1))
        return drawn.to(dtype)
