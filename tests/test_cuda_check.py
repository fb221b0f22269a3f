"""`check` on CUDA candidates. They all give their extension one name, and share one checker."""

import pytest
from cuda_sources import ROW_SUM, row_sum_files

from kernelmut import api

STORE = "if (threadIdx.x == 0) y[blockIdx.x] = partial[0];"
SUM = "for (int col = threadIdx.x; col < cols; col += blockDim.x) sum += row[col];"


@pytest.fixture(scope="module")
def on_gpu():
    with api.Checker("cuda") as checker:
        yield checker


def kinds_in(result):
    return {finding.kind for finding in result.findings}


@pytest.mark.gpu
def test_a_right_kernel_passes_with_no_finding_of_its_own(on_gpu, tmp_path):
    result = on_gpu.check(*row_sum_files(tmp_path))
    assert result.verdict == "pass", result
    assert kinds_in(result).isdisjoint({"reads-outside", "reduced-precision", "unguarded-memory"})


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("old", "new", "layers"),
    [
        ("step = 128", "step = 64", {"fp64"}),
        (
            "= sum;\n    __syncthreads();",
            "= sum;",
            {"fp64", "probes", "memory", "repeatability", "non-finite"},
        ),
        (STORE, f"{STORE} y[gridDim.x] = 1;", {"memory"}),
        (
            "sum += row[col]",
            "sum = __half2float(__hadd(__float2half(sum), __float2half(row[col])))",
            {"precision"},
        ),
        ("extension.row_sum(x.contiguous())", "(extension.row_sum(x.contiguous()), x.sum(1))[1]", {"launch"}),
        ("extension.row_sum(x.contiguous())", "x.sum(1)", {"launch"}),
        (STORE, f"{STORE} y[1LL << 38] = 1;", {"runs"}),
    ],
)
def test_a_fault_fails_in_its_layer(on_gpu, tmp_path, old, new, layers):
    result = on_gpu.check(*row_sum_files(tmp_path, old, new))
    assert result.verdict == "fail", result
    assert result.failures[0].layer in layers, result


@pytest.mark.gpu
def test_shared_memory_that_is_read_before_it_is_written_fails(on_gpu, tmp_path):
    store = "partial[threadIdx.x] = sum;"
    result = on_gpu.check(*row_sum_files(tmp_path, store, f"if (threadIdx.x < cols) {store}"))
    assert result.verdict == "fail", result
    assert "memory" in result.failures[0].beyond, result


@pytest.mark.gpu
def test_a_read_past_a_tensor_is_a_finding_even_if_the_value_is_dropped(on_gpu, tmp_path):
    reading = f"{SUM} (void)static_cast<const volatile float*>(row)[cols + 4];"
    result = on_gpu.check(*row_sum_files(tmp_path, SUM, reading.replace("(void)", "const float unused = ")))
    assert (result.verdict, "reads-outside" in kinds_in(result)) == ("pass", True), result


@pytest.mark.gpu
def test_memory_that_is_no_tensor_is_said_to_be_unguarded(on_gpu, tmp_path):
    scratch = "void* scratch; cudaMalloc(&scratch, 4); cudaFree(scratch);"
    result = on_gpu.check(*row_sum_files(tmp_path, "cudaDeviceSynchronize();", scratch))
    assert (result.verdict, "unguarded-memory" in kinds_in(result)) == ("pass", True), result


def test_a_compile_error_is_the_authors_with_its_line(checker, tmp_path):
    result = checker.check(*row_sum_files(tmp_path, "sum += row[col]", "sum += row[column]"))
    line = ROW_SUM[: ROW_SUM.index(SUM)].count("\n") + 1
    assert result.verdict == "error"
    assert f'identifier "column" is undefined (solution.py:{line})' in result.reason


def test_without_a_gpu_a_kernel_that_compiles_is_incomplete(tmp_path):
    with api.Checker("cpu") as checker:
        result = checker.check(*row_sum_files(tmp_path))
    assert result.verdict == "incomplete"
    assert "row_sum is CUDA, and needs a GPU" in result.reason
