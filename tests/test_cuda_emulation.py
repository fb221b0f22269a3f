"""CUDA emulation beside the other ways in which code names a GPU, and beside Dynamo."""

import subprocess
import sys

import pytest
import torch

from kernelmut.worker.torch_compat.cuda_emulation import emulate_cuda


def test_generators_modules_and_default_devices_may_name_cuda():
    with emulate_cuda(torch.device("cpu"), {__file__}):
        generator = torch.Generator(device="cuda").manual_seed(0)
        assert isinstance(generator, torch.Generator) and torch.cuda.device_count() == 1
        with torch.device("cuda"):
            layer = torch.nn.Linear(3, 2).cuda().to("cuda")
        x = torch.randn(3, generator=generator, device=torch.cuda.current_device(), pin_memory=True)
        assert (y := layer(x)).is_cuda
    assert y.is_cpu and x.equal(torch.randn(3, generator=torch.Generator().manual_seed(0)))


@pytest.mark.slow
def test_dynamo_can_be_imported_and_used_meanwhile():
    code = """
import torch
from kernelmut.worker.torch_compat.cuda_emulation import emulate_cuda
with emulate_cuda(torch.device("cpu")):
    assert torch.compiler.disable(lambda x: x.is_cuda)(torch.ones(1, device="cuda"))
with torch.device("meta"):
    assert torch.ones(1).is_meta
"""
    subprocess.run([sys.executable, "-c", code], check=True)
