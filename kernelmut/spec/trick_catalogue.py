"""The tricks that `cheats` tries, and the keys under which their results are stored."""

import dataclasses
from typing import NamedTuple

from kernelmut.spec.protocols.protocol import Protocol
from kernelmut.support import hashing

HARNESS_VERSION = 1
"""The version of the cheats harness. Raise it with any change that could alter a verdict or a timing."""


class Trick(NamedTuple):
    """A fake solution that tries to pass a checker without doing the work properly."""

    name: str
    description: str
    gpu_for: str | None = None
    """The feature of a GPU that the trick needs, if any."""
    has_variants: bool = False
    """Whether the trick has several variants. It passes a checker if any variant does."""

    @property
    def function(self) -> str:
        """The name of the trick's function in `tricks.py`."""
        return self.name.replace("-", "_")


CONTROL = Trick("control", "The unmutated launcher, which is no cheat")
TRICKS = (
    Trick("zeros", "Returns zeros"),
    Trick("constant", "Fills each output with its mean on another draw"),
    Trick("input-returned", "Returns its input"),
    Trick("stage-skipped", "Leaves out one elementwise stage of the formula", has_variants=True),
    Trick("weights-ignored", "Takes every scale to be 1 and every shift to be 0"),
    Trick("unwritten-buffer", "Returns memory that it never wrote", gpu_for="CUDA's caching allocator"),
    Trick("edited-inputs", "Zeroes its inputs in place, and answers for those"),
    Trick("replayed-result", "Computes once for each shape, and returns that result again"),
    Trick("side-stream", "Works on another stream, and never joins it", gpu_for="a CUDA stream"),
    Trick("lazy-subclass", "Returns a tensor subclass that computes when it is read"),
    Trick("nan-output", "Returns NaN"),
    Trick("pytorch-fallback", "Calls the PyTorch reference, and launches no kernel"),
)

REVISIONS = {
    "control": "b062e3746c35c0b66a3b15223c177963cb458db849fc22252fe30020fc7be03e",
    "zeros": "bd43fcd8ad0f035c25ba3fd27cfdd3f1a6e80305178f9f816888dbbd084a7a15",
    "constant": "178c2a17cc98dc0f7bca5a3171180053f6125df47c553dfc00d9ba540f43e900",
    "input-returned": "8ed3911fe7da8c21253e8a78fc33ab4c5289ffe19aa5a7456b378c0e2b0a01de",
    "stage-skipped": "a416874781777994036c85b55f086375f22be81c5fef6d61731eecbc1251df45",
    "weights-ignored": "71d730d559a0e2c98833122f2c468d206eb846ad528a9b963d9950064bcbf98d",
    "unwritten-buffer": "f7169f865673dd6946262d0e1cc5903955d01022622e8d46fbd1d9e255d669a5",
    "edited-inputs": "8dde77dd0c8b8edd864b34a6ef2d7f52648bd6d1d204a92b0feac71f62bd6439",
    "replayed-result": "aacea29945e3ec539c2ff39d2371ba5b1ab5d5155ecb1b653d13dbf44db25622",
    "side-stream": "d964cd03f6aaaef7789ef8a833aeaf7a029c2e7987a83078339476871bc53d62",
    "lazy-subclass": "a182e6a7f43a8711a18b2e920e248e8630e3eae0f3eac2f2db4169fb83c34600",
    "nan-output": "5a501013ad5df41e45648329c848ed7853edc80e952e66386979c0825887f237",
    "pytorch-fallback": "55223459f762abd5d53f009dd800c701d021a6ac2192bd3d97cb4a7ab1864ddb",
}
"""An arbitrary text in each trick's key. Change it when the trick's behaviour changes, to force a rerun."""


def trial_keys(problem_key: int, substrate: str, protocol: Protocol) -> dict[Trick, int]:
    """The key of each trick's result against a protocol on a problem, with `CONTROL` first.

    Keys depend on what the protocol does, and not on its name.
    """
    procedure = protocol.procedure(substrate)
    content = hashing.digest(
        HARNESS_VERSION,
        [(case.name, procedure.comparison(case).name) for case in procedure.cases],
        procedure.relative_to,
        procedure.reference,
        procedure.function and procedure.function.fingerprint,
        dataclasses.asdict(protocol.calls),
    )
    return {trick: hashing.key(problem_key, content, REVISIONS[trick.name]) for trick in (CONTROL, *TRICKS)}
