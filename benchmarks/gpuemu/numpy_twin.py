"""The faulty twin of the NumPy softmax. It is written out, since rules edit only Triton code."""

import numpy as np
import torch

TILE = 128


def softmax(x: torch.Tensor) -> torch.Tensor:
    width = x.shape[-1]
    # The fault: `np.pad` fills with zeros, and each of them adds to the sum.
    rows = np.pad(x.cpu().numpy().astype(np.float32), [(0, 0), (0, -width % TILE)])
    weights = np.exp(rows - rows.max(-1, keepdims=True))
    return torch.from_numpy(weights[..., :width] / weights.sum(-1, keepdims=True)).to(x)
