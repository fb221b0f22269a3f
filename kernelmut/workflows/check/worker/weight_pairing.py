"""Weight pairing, as `model_task` imports it."""

from kernelmut.worker.models.weight_pairing import pair_up

__all__ = ["pair_up"]
