"""What we assume of Triton's and PyTorch's private names. A failure here names what a new release changed."""

import ast
import ctypes
import inspect
import re
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from kernelmut.worker import torch_compat, triton_backend
from kernelmut.worker.torch_compat import dispatch, settings, tensors, tf32
from kernelmut.worker.triton_backend import launches

aten = torch.ops.aten

# The parameters that our wrappers pass on by position. An empty text only asks that the name exists.
TRITON = {
    "triton.backends.compiler:GPUTarget": "backend arch warp_size",
    "triton.backends.nvidia:driver.CudaLauncher": "src metadata",
    "triton.compiler:ASTSource": "fn signature constexprs attrs",
    "triton.compiler:compile": "src target options",
    "triton.compiler:make_backend": "target",
    "triton.compiler.code_generator:CodeGenerator.visit": "self node",
    "triton.compiler.compiler:CompiledKernel._init_handles": "self",
    "triton.compiler.compiler:CompiledKernel.launch_metadata": "self grid stream args",
    "triton.compiler.compiler:CompiledKernel.run.fget": "self",
    "triton.compiler.errors:CompilationError": "src node",
    "triton.compiler.errors:CompileTimeAssertionFailure": "src node",
    "triton.language.semantic:TritonSemantic._str_to_dot_input_precision": "self input_precision",
    "triton.runtime.autotuner:Autotuner._bench": "self args config",
    "triton.runtime.autotuner:Autotuner.prune_configs": "self kwargs",
    "triton.runtime.autotuner:Autotuner.run": "self args kwargs",
    "triton.runtime.cache:triton_key": "",
    "triton.runtime.driver:_create_driver": "",
    "triton.runtime.errors:InterpreterError": "",
    "triton.runtime.errors:OutOfResources": "",
    "triton.runtime.errors:PTXASError": "",
    "triton.runtime.interpreter:FunctionRewriter.ast_transformer.visit": "node",
    "triton.runtime.interpreter:GridExecutor": "fn arg_names grid",
    "triton.runtime.interpreter:InterpretedFunction.run": "self args grid warmup",
    "triton.runtime.interpreter:InterpreterBuilder.binary_op": "self lhs rhs",
    "triton.runtime.interpreter:InterpreterBuilder.cast_impl": "self src dst_type",
    "triton.runtime.interpreter:InterpreterBuilder.create_dot": "self a b d input_precision",
    "triton.runtime.interpreter:InterpreterBuilder.create_masked_load": "self ptrs mask",
    "triton.runtime.interpreter:InterpreterBuilder.create_splat": "self",
    "triton.runtime.interpreter:InterpreterBuilder.set_grid_idx": "self",
    "triton.runtime.interpreter:ReduceOps.sum": "self input",
    "triton.runtime.interpreter:_convert_float": "input input_dtype output_dtype rounding_mode",
    "triton.runtime.interpreter:_get_np_dtype": "tt_dtype",
    "triton.runtime.interpreter:_patch_builtin": "pkg builder",
    "triton.runtime.interpreter:interpreter_builder.options.sanitize_overflow": "",
    "triton.runtime.jit:JITFunction._do_compile": "self key",
    "triton.runtime.jit:JITFunction.run": "self args grid warmup",
    "triton.runtime.jit:KernelInterface": "",
    "triton.runtime.jit:_normalize_ty": "ty",
    "triton:knobs.compilation.always_compile": "",
    "triton:knobs.compilation.store_binary_only": "",
    "triton:knobs.runtime.kernel_load_start_hook.remove": "",
}
TORCH = {
    "torch._ops:OpOverload": "",
    "torch._higher_order_ops.triton_kernel_wrap:kernel_side_table.id_to_kernel": "",
    "torch._dynamo.exc:ShortenTraceback": "",
    "torch.cuda:_lazy_init": "",
    "torch.cuda:_sleep": "cycles",
    "torch.jit._builtins:_register_builtin": "fn op",
    "torch.nn:RNNBase._init_flat_weights": "self",
    "torch.utils.cpp_extension:_write_ninja_file_to_build_library": "",
    "torch.utils._device:DeviceContext": "",
    "torch.utils._device:_device_constructors": "",
    "torch.utils._python_dispatch:TorchDispatchMode._should_skip_dynamo": "",
    "torch.utils._pytree:tree_flatten": "tree",
    "torch.utils._pytree:tree_leaves": "tree",
    "torch.utils._pytree:tree_map": "func tree",
    "torch.utils._pytree:tree_map_only": "type_or_types_or_pred func tree",
    "torch.utils._pytree:tree_unflatten": "leaves treespec",
    "torch:ops.aten.empty._op": "",
    "torch:ops.aten.empty.memory_format._op": "",
}
TORCH_WITH_CUDA = ["_cuda_clearCublasWorkspaces", "_cuda_getDeviceCount", "_cuda_init"]
# Each of these is exercised by one of the tests below.
BY_BEHAVIOUR = """
    _src _C _DisableTorchDispatch _buffers _parameters _version _foreach_copy_ _schema _impls
    _disable_current_modes _pop_mode_temporarily _pop_mode _push_mode _get_current_dispatch_mode_stack
    _len_torch_dispatch_stack _disabled_torch_function_impl _make_wrapper_subclass
    _dispatch_has_computed_kernel_for_dispatch_key _scaled_dot_product_attention_math
    _get_cudnn_benchmark _get_cudnn_deterministic _get_cudnn_enabled _get_deterministic_algorithms
    _set_cudnn_benchmark _set_cudnn_deterministic _set_cudnn_enabled _set_deterministic_algorithms
    _get_fp32_precision_getter _set_fp32_precision_setter
"""
OF_PYTHON = {"_exit", "_getframe"}


@pytest.mark.parametrize(("name", "parameters"), (TRITON | TORCH).items())
def test_a_private_name_exists_and_takes_what_we_pass(name, parameters):
    found = resolve_name(name)
    if expected := parameters.split():
        assert list(inspect.signature(found).parameters)[: len(expected)] == expected


@pytest.mark.skipif(not torch.version.cuda, reason="this PyTorch is not built for CUDA")
@pytest.mark.parametrize("name", TORCH_WITH_CUDA)
def test_a_build_for_cuda_has(name):
    assert callable(getattr(torch._C, name))


def private_names_in(package):
    for path in Path(package.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and re.match(r"triton\.|torch\b.*\._", node.module):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.Attribute) and re.match("_[a-zA-Z]", node.attr):
                yield from [node.attr] * (ast.unparse(node.value) != "self")


def test_every_private_name_that_we_use_has_a_contract():
    listed = set(re.findall(r"\w+", " ".join([*TRITON, *TORCH, *TORCH_WITH_CUDA, BY_BEHAVIOUR])))
    patched = {name for hooks in launches._HOOKS.values() for _, name, _ in hooks}
    used = {*private_names_in(triton_backend), *private_names_in(torch_compat), *patched}
    assert len(used) > 50
    assert used - listed - OF_PYTHON == set()


# Triton


def copy(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(y_ptr + at, tl.load(x_ptr + at, mask=at < n), mask=at < n)


def test_a_kernel_keeps_its_source_parameters_and_caches_where_we_change_them():
    kernel = JITFunction(copy)
    assert kernel._src.startswith("def copy(")
    assert [(each.is_constexpr, each.do_not_specialize) for each in kernel.params[2:]] == [
        (False, False),
        (True, False),
    ]
    assert kernel.device_caches.default_factory == kernel.create_binder
    assert (kernel.hash, kernel.used_global_vals) == (None, {})
    assert InterpretedFunction(copy).rewriter.rewrite_ast().__name__ == "copy"


def test_a_tuner_keeps_its_configs_hooks_and_cache_where_we_change_them():
    configs = [triton.Config({"BLOCK": size}) for size in (16, 32)]
    tuner = triton.autotune(configs, key=["n"])(JITFunction(copy))
    assert (tuner.configs, tuner.cache, tuner.base_fn) == (configs, {}, copy)
    assert tuner.arg_names == ["x_ptr", "y_ptr", "n", "BLOCK"]
    assert "reset_only" in inspect.signature(tuner.pre_hook).parameters
    assert {"cache_results", "fn", "keys"} <= vars(tuner).keys()


def test_the_interpreter_discards_its_overflow_checks_and_patched_builtins_are_none():
    """We skip those checks, and take a patched name as a sign that its whole module is."""
    assert interpreter.interpreter_semantic.device_assert(None, "never evaluated", None) is None
    scope = interpreter._LangPatchScope()
    interpreter._patch_builtin(tl.math, interpreter.interpreter_builder, scope)
    still_builtin = [name for name, member in vars(tl.math).items() if tl.core.is_builtin(member)]
    scope.restore()
    assert still_builtin == [] and tl.core.is_builtin(tl.math.exp)


COMPILING = """
import torch
from test_contracts import JITFunction, copy
from kernelmut.worker.triton_backend import compilation, kernels, recompilation

def around(request, compile_it):
    requests.append(request)
    return compile_it()

def binary_for(n):
    return kernel.warmup(x, x, n, BLOCK=32, grid=(1,))

requests, lines, kernel, x = [], set(), JITFunction(copy), torch.empty(32, device="meta")
compilation.compile_without_device()
compilation.keep_ir()
recompilation.intercept_compiler(around)
kernel.device_caches.clear()
seen = []
with compilation.after_front_end(lambda ir, threads: seen.append((compilation.tile_shapes(ir), threads))):
    binary = binary_for(32)
assert seen == [({(32,)}, 128)]
assert "tt.store" in compilation.ir_of(binary)
assert compilation.hash_of(binary) != compilation.hash_of(binary_for(1))
with kernels.unspecialised(kernel):
    assert binary_for(32) is binary_for(1)
specialisation = requests[0].describe(binary, lambda function, line: lines.add(line))
assert {1, 2} <= lines and not specialisation.differs_now([kernel])
"""


SHARING = """
import torch, triton, triton.language as tl
from triton.backends.nvidia.compiler import CUDABackend
from kernelmut.worker.triton_backend import compilation

@triton.jit
def kernel(x_ptr, n, LOOPS: tl.constexpr):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    y = tl.zeros((16, 16), tl.float32)
    if LOOPS:
        for step in range(n):
            x = tl.load(x_ptr + step * 256 + at)
            y += tl.dot(x, x)
    tl.store(x_ptr + at, y)

def compiled():
    kernel.device_caches.clear()
    ways = [(False, 2, 4), (False, 3, 4), (False, 3, 2), (True, 1, 4), (True, 3, 4)]
    x = torch.empty(256, dtype=torch.float16)
    binaries = (kernel.warmup(x, 16, a, num_stages=b, num_warps=c, grid=(1,)) for a, b, c in ways)
    return [(compilation.hash_of(each), each.metadata) for each in binaries]

compilation.compile_without_device()
triton.knobs.compilation.always_compile = True
alone, assembled, real = compiled(), [], CUDABackend.make_cubin
CUDABackend.make_cubin = lambda *args: assembled.append(None) or real(*args)
with compilation.sharing_back_end():
    assert compiled() == alone
assert len(assembled) == len(dict(alone)) == 4
"""


def test_configs_share_a_compilation_only_where_their_binaries_are_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    (script := tmp_path / "sharing.py").write_text(SHARING)
    subprocess.run([sys.executable, script], cwd=Path(__file__).parent, check=True)


def test_a_kernel_compiles_without_a_gpu_and_shows_its_code_and_lines(tmp_path, monkeypatch):
    """In a process of its own, since it replaces Triton's driver and compiler."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    subprocess.run([sys.executable, "-c", COMPILING], cwd=Path(__file__).parent, check=True)


# PyTorch


class Noting(dispatch.EagerDispatchMode):
    def __init__(self, name, seen):
        super().__init__()
        self.name, self.seen = name, seen

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(self.name)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("context", "expected"),
    [
        (lambda _: dispatch.without_dispatch_modes(), []),
        (lambda _: dispatch.without_any_mode(), []),
        (lambda _: dispatch.without_innermost_mode(), ["outer"]),
        (lambda seen: dispatch.beneath_other_modes(Noting("last", seen)), ["inner", "outer", "last"]),
    ],
)
def test_dispatch_modes_can_be_hidden_and_reordered(context, expected):
    seen, x = [], torch.ones(2)
    with Noting("outer", seen), Noting("inner", seen):
        assert dispatch.has_dispatch_modes()
        with context(seen):
            x.neg()
    assert (seen, dispatch.has_dispatch_modes()) == (expected, False)


def test_an_opaque_tensor_sees_every_use():
    class Sevens(dispatch.OpaqueTensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return func(torch.full(args[0].shape, 7.0))

    assert Sevens(torch.ones(2), torch.device("cpu")).sum() == 14


def test_an_operators_schema_says_what_it_writes_and_returns():
    operators = aten.add.Tensor, aten.add_.Tensor, aten.view.default
    assert list(map(dispatch.writes_arguments, operators)) == [False, True, False]
    assert list(map(dispatch.returns_alias, operators)) == [False, True, True]
    assert [each.name for each in dispatch.parameters_of(aten.add.Tensor)] == ["self", "other", "alpha"]
    assert dispatch.has_kernel(aten.add.Tensor, torch.DispatchKey.CPU)
    assert not dispatch.has_kernel(aten.cudnn_convolution.default, torch.DispatchKey.CPU)


def test_a_modules_tables_and_a_tensors_version_are_live():
    norm, x = torch.nn.BatchNorm1d(2), torch.zeros(2)
    tensors.tables_of(norm).buffers["running_mean"] = x
    assert norm.running_mean is x and tensors.tables_of(norm).parameters["weight"] is norm.weight
    before = tensors.write_count(x)
    tensors.copy_all([x], [torch.ones(2)])
    assert (x.tolist(), tensors.write_count(x) > before) == ([1, 1], True)


def test_unfused_attention_gives_its_weights():
    q = torch.randn(1, 3, 4, generator=torch.Generator().manual_seed(0))
    output, weights = tensors.unfused_attention(q, q, q)
    torch.testing.assert_close(weights, (q @ q.mT / 2).softmax(-1))
    torch.testing.assert_close(output, weights @ q)


def test_process_settings_are_read_and_written():
    before, switches = settings.read_settings(), tf32.Tf32Switches.current()
    changed = [torch.float64, *(not each for each in before[1:])]
    settings.write_settings(changed)
    try:
        assert settings.read_settings() == changed
        assert torch.backends.cudnn.benchmark == changed[4]
    finally:
        settings.write_settings(before)
    with tf32.allowing_tf32(False, True):
        assert tf32.tf32_allowed() == (False, True)
    assert tf32.Tf32Switches.current() == switches


def test_an_operator_that_python_overrides_is_listed():
    library = torch.library.Library("contracts", "DEF")
    library.define("same(Tensor x) -> Tensor")
    library.impl("same", torch.clone, "CPU")
    assert "contracts/same/CPU" in settings.overridden_operators()


def test_the_cpu_allocator_has_a_switch_for_zeros():
    switch = ctypes.c_bool.in_dll(ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_cpu_allocator_do_zero_fill")
    torch.full((1000,), 7.0)
    switch.value = True
    try:
        assert not torch.empty(1000).any()
    finally:
        switch.value = False
