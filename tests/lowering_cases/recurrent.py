"""LSTM and GRU stacks."""

import torch

from lowering_cases import Case

BATCH, STEPS, FEATURES, HIDDEN = 2, 3, 5, 4


def stack(name, *, layers=1, directions=1, bias=True, batch_first=False, dropout=0.0):
    """In evaluation mode, with the input, the initial states and the parameters as arguments."""
    gates = HIDDEN * {"lstm": 4, "gru": 3}[name]
    states = [(layers * directions, BATCH, HIDDEN)] * (2 if name == "lstm" else 1)
    shapes = [(BATCH, STEPS, FEATURES) if batch_first else (STEPS, BATCH, FEATURES), *states]
    for features in [FEATURES] + [directions * HIDDEN] * (layers - 1):
        shapes += [(gates, features), (gates, HIDDEN), *[(gates,)] * 2 * bias] * directions

    def function(x, *rest):
        initial, parameters = rest[:2] if name == "lstm" else rest[0], rest[len(states) :]
        options = bias, layers, dropout, False, directions == 2, batch_first
        output, *finals = getattr(torch, name)(x, initial, parameters, *options)
        return (output.transpose(0, 1) if batch_first else output).view(-1), *finals

    calls = ["linear" if bias else "matmul", name] * layers * directions
    return Case(function, shapes, calls)


CASES = {
    "lstm": stack("lstm", layers=2, directions=2, batch_first=True),
    "lstm, no bias": stack("lstm", bias=False),
    "gru": stack("gru", layers=2, directions=2, dropout=0.5),
    "gru, no bias": stack("gru", bias=False, batch_first=True),
}
