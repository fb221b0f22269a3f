"""An ordinary suite: round sizes, normal values, and the weights that a new layer starts with."""

import pytest
import reference
import torch
from norm import rms_norm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize(("rows", "cols"), [(1, 32), (4, 64), (8, 128)])
def test_matches_pytorch(rows, cols):
    x, weight = torch.randn(rows, cols, device=DEVICE), torch.ones(cols, device=DEVICE)
    torch.testing.assert_close(rms_norm(x, weight), reference.rms_norm(x, weight), atol=1e-3, rtol=1e-3)


def test_keeps_the_shape():
    x = torch.randn(2, 16, device=DEVICE)
    assert rms_norm(x, torch.ones(16, device=DEVICE)).shape == x.shape
