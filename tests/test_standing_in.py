"""Code that insists on a GPU runs without one: in a worker, and in a generated test alike."""

import pytest
import torch

from kernelmut.worker import standalone
from kernelmut.worker.torch_compat.cuda_emulation import emulate_cuda


class Insisting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        assert torch.cuda.is_available() and x.is_cuda and x.device.type == "cuda"
        assert torch.cuda.get_device_properties(x.device).multi_processor_count > 0
        assert torch.cuda.get_device_name(0) and not x.pin_memory().is_cpu
        with torch.cuda.device(x.device), torch.cuda.device(device=x.device):
            y = torch.ones_like(x, device=x.device) + x.new_ones(1, device="cuda:0")
        torch.cuda.synchronize()
        return (x.to(x.device) * y).cuda() + torch.zeros(1, device=x.device)

    @staticmethod
    def backward(ctx, dy):
        assert dy.is_cuda and dy.device == torch.device("cuda", torch.cuda.current_device())
        return dy * torch.full((1,), 2.0, device=dy.device)


@pytest.mark.parametrize(
    "pretence",
    [lambda: emulate_cuda(torch.device("cpu"), {__file__}), standalone.as_if_on_gpu],
    ids=["worker", "generated"],
)
def test_both_passes_run_and_torch_is_left_as_it_was(pretence, monkeypatch):
    monkeypatch.setattr(standalone.device, "DEVICE", "cpu")
    x, before = torch.ones(3, requires_grad=True), (dict(vars(torch.Tensor)), torch.empty, torch.cuda.device)
    with pretence():
        y = Insisting.apply(x)
        [gradient] = torch.autograd.grad(y.sum(), x)
        printed = repr(x)
    assert y.tolist() == gradient.tolist() == [2, 2, 2]
    assert printed == repr(x)
    assert (dict(vars(torch.Tensor)), torch.empty, torch.cuda.device) == before
