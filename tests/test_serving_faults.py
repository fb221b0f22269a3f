"""The real mistakes of serving and quantised kernels are seeded, and their substrates' pools show them."""

import pytest

from kernelmut.matrix.rows import Memory, Outcome
from kernelmut.mutation.catalogue import fault_rules, select_rules
from kernelmut.mutation.mutants import edits_of
from kernelmut.runtime import readings
from kernelmut.runtime.executor import Executor
from kernelmut.runtime.probe_jobs import OracleJob
from kernelmut.spec.probes.pool import probe_pool
from kernelmut.spec.targets.target import bundled_substrate
from kernelmut.workflows.census.plan import subject_of, write_program

# For a substrate and a probe of its pool: each rule, with a part of the line that it writes.
MISTAKES = {
    ("varlen_attention", "small/normal"): {
        "assume-equal-lengths": "start = sequence * ",
        "interleave-key-heads": "head % n_kv_heads",
        "drop-offset-term": "length = end",
    },
    ("varlen_attention", "sharp/regimes"): {"assume-nonempty-segment": "tl.maximum(end - start, 1)"},
    ("paged_attention", "ragged/normal"): {
        "logical-for-physical": "pages = positions // page_size",
        "assume-adjacent-pages": "n_pages) + positions",
        "one-lookup-per-tile": "tl.min(positions)",
        "drop-remainder": "page_size + positions",
    },
    ("kv_cache_write", "sharp/regimes"): {"drop-sentinel-test": "if True"},
    ("w4a16_matmul", "ragged/normal"): {
        "hard-code-block-size": "// 128",
        "round-block-index-up": "tl.cdiv(inner",
        "swap-nibbles": "packed_codes",
        "drop-nibble-mask": "packed_codes",
        "read-nibble-as-signed": "packed_codes",
        "shift-zero-point": "+ 1",
        "assume-symmetric-codes": "- 8",
        "drop-addend": "w = codes.to(tl.float32) * scales",
    },
    ("fp8_quantise", "small/normal"): {"wrong-code-limit": "240"},
    ("int8_quantise", "small/normal"): {"truncate-for-round": "tl.clamp(x / scales"},
    ("int8_quantise", "ragged/spikes"): {"wrong-code-limit": "128.0)", "drop-clamp": "tl.minimum"},
}


@pytest.fixture(scope="module")
def interpreter():
    with Executor("cpu") as executor:
        executor.connect()
        yield executor


@pytest.mark.parametrize(("name", "label"), MISTAKES)
def test_each_mistake_runs_and_has_a_witness(name, label, interpreter, tmp_path):
    target, mistakes = bundled_substrate(name), MISTAKES[name, label]
    edits = edits_of(target, select_rules(list(mistakes)))
    programs = []
    for key, (rule, text) in enumerate(mistakes.items(), start=1):
        [edit] = [each for each in edits if each.rule == rule and text in each.after]
        programs.append(write_program(tmp_path, key, target, edit))
    subject = subject_of(target, write_program(tmp_path, 0, target, None))
    probe = dict(probe_pool(target))[label]

    gate, *results = interpreter.run(OracleJob(subject, probe, False, Memory.NAN, programs, None))

    assert (gate.invalid, gate.original_bug) == (None, None)
    shown = [
        result.outcome == Outcome.FINISHED and bool(result.stray_write or result.readings[readings.WRONG])
        for result in results
    ]
    assert dict(zip(mistakes, shown, strict=True)) == dict.fromkeys(mistakes, True)


def test_every_rule_for_such_kernels_is_among_the_mistakes():
    modules = ("segments", "lookups", "quantisation")
    rules = {rule.id for rule in fault_rules() if rule.rewrite.__module__.endswith(modules)}
    assert rules
    assert rules <= {rule for mistakes in MISTAKES.values() for rule in mistakes}
