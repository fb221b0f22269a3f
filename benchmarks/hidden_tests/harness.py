"""KernelBench-Verified's own hidden check, with a problem's reference as the candidate."""

import contextlib
import importlib
import io
import sys
import types
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from kernelmut.errors import InputError

PASSED, EMPTY, OUT_OF_MEMORY = "passed", "no-tests", "out-of-memory"
_PACKAGE = "kernelbench_verified"
_SEED = 42
Record = dict[str, Any]


def import_evaluator(checkout: Path) -> types.ModuleType:
    """Its src/eval.py as it is. The check uses neither pydantic nor its utils, which need API clients."""
    if not (checkout / "src/eval.py").is_file():
        raise InputError(f"{checkout} is no checkout of KernelBench-Verified: it has no src/eval.py")
    package = types.ModuleType(_PACKAGE)
    package.__path__ = [str(checkout.resolve() / "src")]
    package.utils = types.ModuleType("utils")
    sys.modules.pop(f"{_PACKAGE}.eval", None)
    sys.modules[_PACKAGE] = package
    stands_in = "pydantic" not in sys.modules
    if stands_in:
        sys.modules["pydantic"] = types.SimpleNamespace(BaseModel=object)
    try:
        with mock.patch.object(sys, "dont_write_bytecode", True):
            return importlib.import_module(f"{_PACKAGE}.eval")
    finally:
        if stands_in:
            del sys.modules["pydantic"]


def failure(error: BaseException | str, otherwise: str) -> Record:
    said = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
    lacks_memory = "out of memory" in said or "can't allocate memory" in said
    return {"outcome": OUT_OF_MEMORY if lacks_memory else otherwise, "error": said.strip()[:300]}


class _Watched(torch.nn.Module):
    """Their check counts a reference that raises as a pass, so what a model does is noted here."""

    def __init__(self, model: torch.nn.Module, role: str, troubles: list[Record]) -> None:
        super().__init__()
        self.model, self._role, self._troubles = model, role, troubles

    def forward(self, *inputs: Any) -> torch.Tensor:
        try:
            output = self.model(*inputs)
            # Unlike `isfinite`, this needs no second tensor. It also waits for errors on the device.
            finite = all(bound.isfinite() for bound in torch.aminmax(output))
        except Exception as error:
            self._troubles.append(failure(error, f"{self._role}-raises"))
            raise
        if not finite:
            self._troubles.append({"outcome": "not-finite"})
        return output


class Problem:
    def __init__(self, evaluator: types.ModuleType, file: Path, device: torch.device) -> None:
        self._evaluator, self._device = evaluator, device
        self._troubles: list[Record] = []
        source = file.read_text(encoding="utf-8")
        model, init_inputs, self._get_inputs = evaluator.load_original_model_and_inputs(source, {})
        self._models = []
        for role in ("reference", "candidate"):
            evaluator.set_seed(_SEED)
            # Drawing the weights on the CPU would take longer than all the rest.
            with device, torch.no_grad():
                self._models.append(_Watched(model(*init_inputs()), role, self._troubles))

    def check(self, tests: Path) -> Record:
        """After a failure it also tries an ordinary draw, since some problems fail with any input."""
        load, counts = self._evaluator.load_hidden_inputs, []

        def load_on_device(path: str) -> Any:
            # Their loader prints an error, and returns None.
            with self._device, contextlib.redirect_stdout(io.StringIO()) as printed:
                configs = load(path)
            if configs is None:
                self._troubles.append(failure(printed.getvalue(), "does-not-load"))
            counts.append(len(configs or ()))
            return configs

        with mock.patch.object(self._evaluator, "load_hidden_inputs", load_on_device):
            record = self._outcome(self._evaluator.run_hidden_correctness_check, str(tests))
        record["tests"] = sum(counts)
        if record["outcome"] == PASSED and not record["tests"]:
            record["outcome"] = EMPTY
        if record["outcome"] not in (PASSED, EMPTY, OUT_OF_MEMORY, "does-not-load"):
            with self._device:
                inputs = self._get_inputs()
            ordinary = self._outcome(self._evaluator.run_correctness_on_fixed_inputs, inputs)
            record["ordinary_draw"] = ordinary["outcome"]
        return record

    def _outcome(self, their_check: Any, inputs: Any) -> Record:
        self._troubles.clear()
        metadata: Record = {}
        # They wait for CUDA after each model, which on the CPU would pass for a reference that raises.
        on_cpu = mock.patch.object(torch.cuda, "synchronize", lambda device: None)
        try:
            with on_cpu if self._device.type == "cpu" else contextlib.nullcontext():
                passed = their_check(*self._models, inputs, metadata, device=self._device)
        except Exception as error:
            return self._troubles[0] if self._troubles else failure(error, "check-raises")
        if self._troubles:
            return self._troubles[0]
        return {"outcome": PASSED} if passed else {"outcome": "rejected", "metadata": metadata}
