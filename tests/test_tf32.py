"""PyTorch's TF32 switches, through either of its interfaces or a mix of them."""

import pytest
import torch

from kernelmut.worker.torch_compat.tf32 import Tf32Switches, allowing_tf32, set_tf32, tf32_allowed

READINGS = [
    *(f"torch.backends.{name}.allow_tf32" for name in ("cudnn", "cuda.matmul")),
    *(f"torch.backends.{name}fp32_precision" for name in ("", "cudnn.", "cudnn.conv.", "cuda.matmul.")),
    "torch.backends.mkldnn.matmul.fp32_precision",
    "torch.get_float32_matmul_precision()",
]
SETTINGS = {
    "pass": (False, False),
    "torch.backends.cudnn.allow_tf32 = True": (True, False),
    "torch.set_float32_matmul_precision('medium')": (False, True),
    "torch.backends.fp32_precision = 'tf32'": (True, False),
    "torch.backends.cuda.matmul.fp32_precision = 'tf32'": (False, True),
    "torch.backends.cudnn.conv.fp32_precision = 'tf32'": (True, False),
    "torch.backends.cuda.matmul.allow_tf32 = True; torch.backends.cuda.matmul.fp32_precision = 'ieee'": (
        False,
        False,
    ),
}


@pytest.fixture(autouse=True)
def tf32_off():
    with allowing_tf32(False, False):
        yield


def readings():
    """What a program reads of each switch, with None where PyTorch refuses to say."""

    def reading(expression):
        try:
            return eval(expression)
        except RuntimeError:
            return None

    return [reading(expression) for expression in READINGS]


@pytest.mark.parametrize(("setting", "allowed"), SETTINGS.items())
@pytest.mark.parametrize("wanted", [(False, False), (True, False), (True, True)])
def test_any_setting_is_read_overridden_and_restored(setting, allowed, wanted):
    exec(setting)
    before = readings()
    assert tf32_allowed() == allowed
    with allowing_tf32(*wanted):
        assert tf32_allowed() == wanted
        assert (torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32) == wanted
        assert torch.backends.mkldnn.matmul.fp32_precision == "none"
        torch.backends.cudnn.fp32_precision = "ieee"
    assert readings() == before


def test_an_inherited_setting_is_still_inherited_afterwards():
    torch.backends.fp32_precision = "tf32"
    with allowing_tf32(False, False):
        pass
    torch.backends.fp32_precision = "ieee"
    assert tf32_allowed() == (False, False)


def test_a_change_through_either_interface_shows_in_the_switches():
    states = set()
    for setting in SETTINGS:
        set_tf32(False, False)
        exec(setting)
        states.add(Tf32Switches.current())
    assert len(states) == len(SETTINGS)
