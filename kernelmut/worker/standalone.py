"""The helpers of generated tests and scripts, which get a verbatim copy of the definitions that they use.

The search for witnesses draws and compares with these too, so a generated test repeats what was measured. The
draws duplicate `inputs.py`, and the comparison the oracle's. Use only the standard library and PyTorch's
public names. Keep lines within 88 columns, so that a copy is well formatted at any usual width.
"""

import ast
import base64
import contextlib
import copy
import dataclasses
import functools
import importlib
import math
import operator
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import SkipTest, mock

import torch
from torch.overrides import TorchFunctionMode

# Unlike `is_available`, this does not start CUDA, so a forked process can still use it.
DEVICE = "cuda" if torch.cuda.device_count() else "cpu"


def interpret_without_a_gpu() -> None:
    """Select Triton's interpreter if need be. Call this before Triton is imported."""
    if DEVICE == "cpu":
        os.environ.setdefault("TRITON_INTERPRET", "1")
    if os.environ.get("TRITON_INTERPRET") == "1":
        with contextlib.suppress(ImportError, AttributeError):
            mend_interpreter(importlib.import_module("triton.runtime.interpreter"))


class AsCompiled(ast.NodeTransformer):
    """Rewrites two things that Triton's compiler accepts and its interpreter may not.

    One is `.value` of a constant, which the interpreter does not wrap. The other is a
    loop's run-time bound, which Triton 3.6 converts in a way that NumPy 2.4 refuses.
    """

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        if node.attr != "value" or not isinstance(node.ctx, ast.Load):
            return node
        return self.through("getattr(x, 'value', x)", node.value)

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        whole = "x.handle.data.item() if hasattr(x, 'handle') else x"
        if isinstance(loop := node.iter, ast.Call):
            loop.args = [self.through(whole, bound) for bound in loop.args]
            for keyword in loop.keywords:
                keyword.value = self.through(whole, keyword.value)
        return node

    def through(self, expression: str, x: ast.expr) -> ast.expr:
        function = ast.parse(f"lambda x: {expression}", mode="eval").body
        for part in ast.walk(function):
            ast.copy_location(part, x)
        return ast.copy_location(ast.Call(function, [x], []), x)


def mend_interpreter(interpreter: Any) -> None:
    """Make Triton's interpreter apply `AsCompiled` to every kernel."""
    visit = interpreter.FunctionRewriter.ast_transformer.visit
    interpreter.FunctionRewriter.ast_transformer = SimpleNamespace(
        visit=lambda tree: visit(AsCompiled().visit(tree)),
    )


def load(module: str, name: str, folder: str | None = None) -> Any:
    """Import from a module that `import` cannot name, such as `19_ReLU`."""
    if folder and (place := str(Path(folder).absolute())) not in sys.path:
        sys.path.insert(0, place)
    return operator.attrgetter(name)(importlib.import_module(module))


def tensor(
    draw: Callable[..., torch.Tensor],
    shape: Sequence[int],
    seed: int = 0,
    scale: float = 1.0,
    offset: float = 0.0,
    then: Sequence[Callable[..., torch.Tensor]] = (),
    dtype: torch.dtype = torch.float32,
    strides: Sequence[int] = (),
    padding: int = 0,
) -> torch.Tensor:
    """Draw a tensor that is the same on any device, amid bytes of `padding`."""
    strides = strides or torch.empty(shape, device="meta").stride()
    axes = list(zip(shape, strides, strict=True))
    distinct = [size if stride else min(size, 1) for size, stride in axes]
    usual = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    with torch.device("cpu"):
        values = draw(torch.empty(distinct), torch.Generator().manual_seed(seed))
    torch.set_default_dtype(usual)
    if values.is_floating_point():
        values = values * scale + offset
    for step in then:
        values = step(values)
    if dtype.is_floating_point and dtype.itemsize == 1:
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    margin, reach = 2**16, sum(size * stride for size, stride in axes)
    memory = torch.zeros(reach + 2 * margin, dtype=dtype, device=DEVICE)
    memory.view(torch.uint8).fill_(padding * (dtype != torch.bool))
    memory.as_strided(distinct, strides, margin).copy_(values)
    return memory.as_strided(shape, strides, margin).detach()


def given(*values: float) -> Callable[..., torch.Tensor]:
    """A draw of exactly these numbers, in row-major order."""
    dtype = torch.float64 if float in map(type, values) else torch.int64
    return lambda out, _: torch.tensor(values, dtype=dtype).view(out.shape)


def decoded(text: str, dtype: torch.dtype) -> Callable[..., torch.Tensor]:
    """A draw of the elements whose bytes are in this Base64 text."""
    values = torch.frombuffer(bytearray(base64.b64decode(text)), dtype=dtype)
    values = values.double() if dtype.is_floating_point else values
    return lambda out, _: values.view(out.shape)


def codes(dtype: torch.dtype) -> Callable[..., torch.Tensor]:
    """A draw of any bits of an integer dtype, as in quantised or packed weights."""
    low = torch.iinfo(dtype).min
    return lambda out, rng: out.to(dtype).random_(low, None, generator=rng)


def zeros(out: torch.Tensor, _: torch.Generator) -> torch.Tensor:
    return out.zero_()


def full(value: float) -> Callable[..., torch.Tensor]:
    return lambda out, _: out.fill_(value)


def uniform(out: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    return out.uniform_(generator=rng)


def normal(out: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    return out.normal_(generator=rng)


def between(low: float, high: float) -> Callable[..., torch.Tensor]:
    return lambda out, rng: out.uniform_(low, high, generator=rng)


def integers(low: int, below: int) -> Callable[..., torch.Tensor]:
    return lambda out, rng: out.random_(low, below, generator=rng)


def bits(out: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    return codes(torch.int32)(out, rng)


def uniform_times_scalar(out: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    return torch.rand((), generator=rng) * uniform(out, rng)


def constant(out: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    return out.fill_(torch.randn((), generator=rng))


def ties(out: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    return out.random_(-2, 3, generator=rng)


def sparse(out: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    return normal(out, rng) * (torch.rand(out.shape, generator=rng) < 1 / 16)


def spikes(out: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    normal(out, rng)
    return out.where(torch.rand(out.shape, generator=rng) >= 1 / 64, out * 1e3)


def ramp(out: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    start = torch.rand((), generator=rng) / 8
    return torch.linspace(0, 1, out.numel()).view(out.shape) + start


def log_uniform(out: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    signs = normal(out, rng).sign()
    return signs * torch.pow(10, torch.rand(out.shape, generator=rng) * 6 - 3)


def row_scales(out: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    rows = (*out.shape[:1], *[1] * (out.dim() - 1))
    return normal(out, rng).mul_(10 ** (6 * torch.rand(rows, generator=rng) - 3))


def scattered(shape: Sequence[int], share: float, rng: torch.Generator) -> torch.Tensor:
    """A random mask of about `share` of the elements: the second, but not the first."""
    drawn = torch.empty(shape, dtype=torch.uint8, device=rng.device)
    chosen = drawn.random_(0, None, generator=rng) < round(256 * share)
    chosen.view(-1)[:2] = torch.tensor([False, True])[: chosen.numel()]
    return chosen


def logit_mask(shape: Sequence[int], rng: torch.Generator) -> torch.Tensor:
    """A mask of scattered elements and of whole tiles, which covers no whole line.

    The tiles are most of every second line along the longest axis.
    """
    mask: torch.Tensor = torch.atleast_1d(scattered(shape, 1 / 4, rng))
    lines = mask.movedim(max(range(mask.dim()), key=mask.size), -1)
    (lines[::2] if mask.dim() > 1 else lines)[..., : lines.shape[-1] * 3 // 4] = True
    for axis in range(mask.dim()):
        if mask.shape[axis] > 1:
            mask.select(axis, -1).fill_(False)
    return mask.view(shape)


def masked(out: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    return normal(out, rng).masked_fill_(logit_mask(out.shape, rng), -math.inf)


def indices(below: int, sentinel: int) -> Callable[..., torch.Tensor]:
    """A draw of indices, about a quarter of which are the sentinel."""

    def draw(out: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
        out.random_(0, below, generator=rng)
        return out.masked_fill_(scattered(out.shape, 1 / 4, rng), sentinel)

    return draw


def in_turn(*kinds: tuple[Any, float, float]) -> Callable[..., torch.Tensor]:
    """A draw whose rows cycle through these `(draw, scale, offset)` triples."""

    def draw(out: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
        rows = torch.atleast_1d(out)
        for index, part in enumerate(rows.split(max(1, len(rows) // 32))):
            kind, scale, offset = kinds[index % len(kinds)]
            part.copy_(kind(part, rng) * scale + offset)
        return out

    return draw


def positive(x: torch.Tensor) -> torch.Tensor:
    return x.abs().clamp(min=2.0**-14)


def upper(x: torch.Tensor) -> torch.Tensor:
    return x.triu()


def lower(x: torch.Tensor) -> torch.Tensor:
    return x.tril()


def symmetric(x: torch.Tensor) -> torch.Tensor:
    return (x + x.mT) / 2


def softmax(x: torch.Tensor) -> torch.Tensor:
    return x.softmax(-1)


def ascending(x: torch.Tensor) -> torch.Tensor:
    return x.sort().values


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """Apply `change` to a value, or to each item of its lists, tuples and dicts."""
    if type(value) in (list, tuple):
        return type(value)(mapped(change, item) for item in value)
    if type(value) is dict:
        return {key: mapped(change, item) for key, item in value.items()}
    return change(value)


def mapped_within(change: Callable[[Any], Any], value: Any) -> Any:
    """Like `mapped`, but also for the fields of dataclasses and named tuples."""

    def within(x: Any) -> Any:
        if isinstance(x, tuple) and hasattr(x, "_asdict"):
            return type(x)(*mapped(within, list(x)))
        if type(x) is SimpleNamespace:
            return SimpleNamespace(**mapped(within, vars(x)))
        if not dataclasses.is_dataclass(x) or isinstance(x, type):
            return change(x)
        x = copy.copy(x)
        for name in (each.name for each in dataclasses.fields(x)):
            object.__setattr__(x, name, mapped(within, getattr(x, name, None)))
        return x

    return mapped(within, value)


def outputs(result: Any) -> list[torch.Tensor]:
    """The tensors of a nested result. Keys and fields are sorted by name."""
    if dataclasses.is_dataclass(result):
        result = {f.name: getattr(result, f.name) for f in dataclasses.fields(result)}
    if isinstance(result, Mapping):
        result = [result[key] for key in sorted(result)]
    if isinstance(result, list | tuple):
        return [each for item in result for each in outputs(item)]
    return [result] if isinstance(result, torch.Tensor) else []


def method(cls: Any, name: str, /, **init: Any) -> Any:
    """A function that builds `cls(**init)`, sets its `state`, and calls a method."""

    def call(*args: Any, state: dict[str, Any], **kwargs: Any) -> Any:
        instance = cls(**init)
        if isinstance(instance, torch.nn.Module):
            instance.to(DEVICE)
        for path, value in state.items():
            *parents, last = path.split(".")
            owner = functools.reduce(getattr, parents, instance)
            if torch.is_tensor(value):
                assert getattr(owner, last).shape == value.shape
                delattr(owner, last)  # A module refuses a plain tensor for a parameter.
            setattr(owner, last, value)
        is_call = name == "forward" and callable(instance)
        return (instance if is_call else getattr(instance, name))(*args, **kwargs)

    return call


def seeded(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Build a module with the same weights each time, and move it to the device."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(42)
        module = cls(*args, **kwargs)
    is_module = isinstance(module, torch.nn.Module)
    return module.to(DEVICE).requires_grad_(False) if is_module else module


def with_weights(module: Any, name: str = "forward") -> Any:
    """A module as a function that also takes `weights`. `.T` transposes a weight."""

    def call(*args: Any, weights: dict[str, Any], **kwargs: Any) -> Any:
        state = {}
        for key, x in weights.items():
            own = operator.attrgetter(path := key.removesuffix(".T"))(module)
            x = (x if key == path else x.transpose(0, 1)).reshape(own.shape)
            is_alike = (x.stride(), x.dtype) == (own.stride(), own.dtype)
            state[path] = x if is_alike else torch.empty_like(own).copy_(x)
        with mock.patch.object(module, "forward", getattr(module, name)):
            return torch.func.functional_call(module, state, args, kwargs)

    return call


def uncompiled() -> Any:
    """A context that turns `torch.compile` off, if anything has used it."""
    if "torch._dynamo" in sys.modules:
        return torch.compiler.set_stance("force_eager")
    return contextlib.nullcontext()


def run(function: Any, /, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    """Call a function with NaN in its uninitialised tensors, and return its outputs.

    Otherwise an element that it never writes could hold an earlier, right result.
    """

    def filled(allocate: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            x = allocate(*args, **kwargs)
            x.data.fill_(math.nan if x.is_floating_point() else 0)
            return x

        return call

    allocators = {
        torch: ("empty", "empty_like", "empty_strided"),
        torch.Tensor: ("new_empty", "new_empty_strided"),
    }
    with uncompiled(), contextlib.ExitStack() as stack:
        for owner, names in allocators.items():
            for name in names:
                stand_in = filled(getattr(owner, name))
                stack.enter_context(mock.patch.object(owner, name, stand_in))
        return outputs(function(*args, **kwargs))


def widen(x: Any) -> Any:
    """A float tensor or dtype as fp64. An 8-bit float is a code, and is kept."""
    narrow = (torch.float32, torch.float16, torch.bfloat16)
    if isinstance(x, torch.Tensor):
        return x.double() if x.dtype in narrow else x
    return torch.float64 if isinstance(x, torch.dtype) and x in narrow else x


class WidenedToFp64(TorchFunctionMode):
    """Keeps code in fp64 even where it casts down, as with `.float()`."""

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Any = (),
        kwargs: Any = None,
    ) -> Any:
        if func in (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16):
            func = torch.Tensor.double
        args, kwargs = mapped(widen, (args, kwargs or {}))
        return mapped(widen, func(*args, **kwargs))


def in_fp64(function: Any, /, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    """Call a function on fp64 copies of its arguments, and return its outputs."""

    def copied(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        wide = widen(x.detach()).clone(memory_format=torch.contiguous_format)
        return wide.requires_grad_(x.requires_grad)

    args, kwargs = mapped_within(copied, (args, kwargs))
    with uncompiled(), WidenedToFp64():
        return outputs(function(*args, **kwargs))


def gradients(function: Any, *upstream: torch.Tensor | None) -> Any:
    """Wrap a function to return the gradients of the arguments that need one."""

    def backward(*args: Any, **kwargs: Any) -> Any:
        leaves: list[Any] = []
        mapped_within(leaves.append, (args, kwargs))
        wanted = [x for x in leaves if getattr(x, "requires_grad", False)]
        pairs = zip(outputs(function(*args, **kwargs)), upstream, strict=True)
        used = [(y, dy) for y, dy in pairs if dy is not None and y.requires_grad]
        ys, dys = zip(*used, strict=True)
        return torch.autograd.grad(ys, wanted, dys, materialize_grads=True)

    return backward


def on_copies(function: Any) -> Any:
    """Wrap a function to run on copies, since autograd forbids writes to a leaf."""

    def copied(x: Any) -> Any:
        return x.clone() if isinstance(x, torch.Tensor) else x

    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = mapped_within(copied, (args, kwargs))
        return function(*args, **kwargs)

    return call


def writing(function: Any, *places: Any) -> Any:
    """Wrap a function so that it also returns these arguments, which it writes to.

    A place is a position or a keyword, or a tuple of one and of keys within it.
    """

    def member(x: Any, key: int | str) -> Any:
        return x[key] if type(x) in (list, tuple, dict) else getattr(x, str(key))

    def call(*args: Any, **kwargs: Any) -> Any:
        given: dict[Any, Any] = dict(enumerate(args))
        given |= kwargs
        paths = [each if isinstance(each, tuple) else (each,) for each in places]
        written = [functools.reduce(member, path, given) for path in paths]
        return function(*args, **kwargs), written

    return call


def imported_kernels(attribute: str) -> list[Any]:
    """The kernels with this attribute at the top level of any imported module."""
    others = {*sys.stdlib_module_names, "torch", "triton", "numpy", "sympy", "_pytest"}
    base = getattr(sys.modules.get("triton"), "KernelInterface", ())
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in others:
            for kernel in list(getattr(module, "__dict__", {}).values()):
                # A decorator such as `@triton.heuristics` keeps what it wraps in `fn`.
                while issubclass(type(kernel), base):
                    if hasattr(kernel, attribute):
                        found[id(kernel)] = kernel
                    kernel = getattr(kernel, "fn", None)
    return list(found.values())


def spell_out_constexpr() -> None:
    """Respell the kernels' annotations: the interpreter knows only `tl.constexpr`."""
    for kernel in imported_kernels("rewrite"):
        if any("constexpr" in str(each) for each in kernel.fn.__annotations__.values()):
            hints = kernel.rewrite().__annotations__
            for name, hint in hints.items():
                if str(hint).endswith(".constexpr"):
                    hints[name] = "tl.constexpr"


@contextlib.contextmanager
def autotuned_to(index: int) -> Iterator[None]:
    """Make each autotuned kernel take this config, or else the next that fits."""

    def pinned(kernel: Any, launch: Any, /, *args: Any, **kwargs: Any) -> Any:
        configs = kernel.configs
        if len(configs) < 2:
            return launch(kernel, *args, **kwargs)
        if kernel.early_config_prune:
            named = dict(zip(kernel.arg_names, args, strict=False))
            configs = list(kernel.early_config_prune(configs, named, **kwargs))
        unfit = ("OutOfResources", "AssertionFailure", "PTXASError")
        first, cause = index % len(configs), None
        for config in configs[first:] + configs[:first]:
            try:
                with mock.patch.object(kernel, "configs", [config]):
                    return launch(kernel, *args, **kwargs)
            except Exception as error:
                if not type(error).__name__.endswith(unfit):
                    raise
                cause = error
        raise RuntimeError("no autotune config fits this device") from cause

    tuners = [load("triton.runtime", "Autotuner")]
    with contextlib.ExitStack() as stack:
        for tuner in tuners:
            tuners += tuner.__subclasses__()
            if launch := vars(tuner).get("run"):
                stand_in = functools.partialmethod(pinned, launch)
                stack.enter_context(mock.patch.object(tuner, "run", stand_in))
        yield


def on_cpu(function: Any) -> Any:
    def cpu(x: Any) -> Any:
        is_cuda = isinstance(x, str | torch.device) and str(x).startswith("cuda")
        return "cpu" if is_cuda else x

    return lambda *a, **k: function(*map(cpu, a), **{n: cpu(k[n]) for n in k})


def pretend(answer: Any, truth: Any) -> Any:
    """Make a stub: your code gets `answer`, and PyTorch and Triton get `truth`."""

    def ask(*args: Any) -> Any:
        asker = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
        return truth(*args) if asker in ("torch", "triton") else answer

    return ask


class NoDevice(contextlib.nullcontext[None]):
    """Replaces `torch.cuda.device`, and does nothing."""

    def __init__(self, device: Any) -> None:
        super().__init__()


def cuda_stand_ins() -> Iterator[tuple[Any, str, Any]]:
    makers = r"(new_)?(empty|zeros|ones|full|rand[a-z]*|(as_)?tensor)(_like|_strided)?"
    for owner in (torch, torch.Tensor):
        for name in dir(owner):
            if re.fullmatch(f"(?!random){makers}|to|arange|eye|linspace", name):
                yield owner, name, on_cpu(getattr(owner, name))
    claims = {"is_cuda": True, "is_cpu": False, "device": torch.device("cuda", 0)}
    for name, answer in claims.items():
        truth = getattr(torch.Tensor, name).__get__
        yield torch.Tensor, name, property(pretend(answer, truth))
    for name in ("cuda", "pin_memory"):
        yield torch.Tensor, name, lambda x, *_, **__: x
    yield torch, "set_default_device", mock.Mock()
    yield torch.cuda, "device", NoDevice
    yield torch.cuda, "is_available", pretend(True, torch.cuda.is_available)
    yield torch.cuda, "device_count", pretend(1, torch.cuda.device_count)
    gpu = SimpleNamespace(name="none", major=8, minor=0, multi_processor_count=4)
    answers = {"get_device_properties": gpu, "get_device_capability": (8, 0)}
    answers |= {"get_device_name": gpu.name, "current_device": 0}
    for name in (*answers, "set_device", "synchronize"):
        yield torch.cuda, name, mock.Mock(return_value=answers.get(name))


@contextlib.contextmanager
def as_if_on_gpu() -> Iterator[None]:
    """Lets code that insists on CUDA tensors run on Triton's interpreter."""
    with contextlib.ExitStack() as stack:
        for owner, name, stand_in in cuda_stand_ins() if DEVICE == "cpu" else ():
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        yield


def require_gpu() -> None:
    if DEVICE == "cpu":
        raise SkipTest("Triton's interpreter rounds to bfloat16 and fp8 wrongly")


def allowed_error(
    exact: torch.Tensor,
    dtype: torch.dtype,
    rtol: float,
    atol: float,
) -> torch.Tensor:
    """The error allowed in each element. It grows with its size and its row's RMS."""
    size = exact.double().abs().nan_to_num(0, 0, 0)
    if not dtype.is_floating_point:
        return torch.zeros_like(size)
    row = size.square().mean(-1, keepdim=True).sqrt() + torch.finfo(dtype).tiny
    return rtol * (size + row) + atol


def wrong_elements(got: Any, exact: Any, allowed: Any) -> Any:
    """Where the error is too large, or only one side is NaN or infinite."""
    got, exact = got.detach().double(), exact.detach().double()
    same = (got == exact) | (got.isnan() & exact.isnan())
    return ~(same | ((got - exact).abs() <= allowed))


def near_ties(rtol: float, function: Any, /, *args: Any, **kwargs: Any) -> list[Any]:
    """Where each integer or fp8 output changes if the inputs move by up to `rtol`.

    Rounding decides such an element, so a correct kernel may give either value.
    """
    rng = torch.Generator().manual_seed(0)

    def moved(x: Any) -> Any:
        if not isinstance(x, torch.Tensor) or widen(x).dtype != torch.float64:
            return x
        signs = torch.rand(x.shape, generator=rng, device="cpu").to(x.device) * 2 - 1
        return x.double() * (1 + rtol * signs.double())

    exact = in_fp64(function, *args, **kwargs)
    masks = [torch.zeros_like(y, dtype=torch.bool) for y in exact]
    for _ in range(32):
        near, named = mapped_within(moved, (args, kwargs))
        others = in_fp64(function, *near, **named)
        for mask, y, other in zip(masks, exact, others, strict=True):
            if y.dtype != torch.float64 and y.shape == other.shape:
                mask |= y.double() != other.double()
    return masks


def assert_close(
    actual: Any,
    expected: Any,
    rtol: float,
    atol: float,
    ignored: Sequence[torch.Tensor] = (),
) -> None:
    assert len(actual) == len(expected), f"{len(actual)} outputs, not {len(expected)}"
    for at, (got, exact) in enumerate(zip(actual, expected, strict=True)):
        assert got.shape == exact.shape, f"the shape is {got.shape}, not {exact.shape}"
        wrong = wrong_elements(got, exact, allowed_error(exact, got.dtype, rtol, atol))
        if not (got.is_floating_point() or exact.is_floating_point()):
            wrong = got != exact  # fp64 does not hold every int64.
        if ignored:
            wrong &= ~ignored[at]
        if wrong.any():
            first = wrong.nonzero()[0].tolist()
            raise AssertionError(
                f"{int(wrong.sum())} of {wrong.numel()} elements are wrong in output "
                f"{at}. The first, at {first}, is {got[tuple(first)].item()}, "
                f"not {exact[tuple(first)].item()}"
            )


def assert_same_dtypes(actual: Any, control: Any) -> None:
    got, wanted = [y.dtype for y in actual], [y.dtype for y in control]
    assert got == wanted, f"the dtypes are {got}, not {wanted}"


def assert_unchanged(got: Any, shape: Sequence[int], *samples: Any) -> None:
    """Assert recorded values. A sample is a flat index, a value and a tolerance."""
    assert got.shape == tuple(shape)
    for index, value, allowed in samples:
        now, once = got.flatten()[index].cpu(), torch.tensor(value, dtype=torch.double)
        assert not wrong_elements(now, once, allowed), f"[{index}]: {now}, not {value}"
