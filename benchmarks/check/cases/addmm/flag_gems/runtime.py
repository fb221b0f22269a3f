"""Stands in for the package that detects the vendor and reads its tuning tables."""

import contextlib
import types

import triton

torch_device_fn = types.SimpleNamespace(device=contextlib.nullcontext)


def get_tuned_config(_operator):
    return [triton.Config({"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 32})]
