"""Activations, softmax, norms, reductions, losses, pooling, matrix products and convolution."""

import itertools
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from independent.orders import (
    CHUNK,
    Implementation,
    Summation,
    chunked_scan,
    doubling_scan,
    in_every_order,
    sequential_scan,
    sequential_sum,
)

# Activations


def relu_by_selection(x: Tensor) -> Tensor:
    return torch.where(x > 0, x, 0)


def relu_by_masking(x: Tensor) -> Tensor:
    return x * (x > 0)


def relu_by_absolute_value(x: Tensor) -> Tensor:
    return (x + x.abs()) / 2


def leaky_relu_by_clamps(x: Tensor, *, negative_slope: float) -> Tensor:
    return x.clamp(min=0) + negative_slope * x.clamp(max=0)


def leaky_relu_by_interpolation(x: Tensor, *, negative_slope: float) -> Tensor:
    return negative_slope * x + (1 - negative_slope) * x.relu()


def leaky_relu_by_absolute_value(x: Tensor, *, negative_slope: float) -> Tensor:
    return (1 + negative_slope) / 2 * x + (1 - negative_slope) / 2 * x.abs()


def sigmoid_by_reciprocal(x: Tensor) -> Tensor:
    return (1 + (-x).exp()).reciprocal()


def sigmoid_by_tanh(x: Tensor) -> Tensor:
    return 0.5 + 0.5 * (x / 2).tanh()


def sigmoid_by_logarithm(x: Tensor) -> Tensor:
    return F.logsigmoid(x).exp()


def swish_fused(x: Tensor) -> Tensor:
    return F.silu(x)


def swish_by_division(x: Tensor) -> Tensor:
    return x / (1 + (-x).exp())


def swish_by_tanh(x: Tensor) -> Tensor:
    return x / 2 * (1 + (x / 2).tanh())


def softsign_by_reciprocal(x: Tensor) -> Tensor:
    return x * (1 + x.abs()).reciprocal()


def softsign_by_complement(x: Tensor) -> Tensor:
    return x.sign() * (1 - 1 / (1 + x.abs()))


def softsign_by_inverse(x: Tensor) -> Tensor:
    return x.sign() / (1 + 1 / x.abs())


def hardtanh_by_selection(x: Tensor) -> Tensor:
    return torch.where(x.abs() > 1, x.sign(), x)


def hardtanh_by_division(x: Tensor) -> Tensor:
    return x / x.abs().clamp(min=1)


def hardtanh_by_relus(x: Tensor) -> Tensor:
    return (x + 1).relu() - (x - 1).relu() - 1


def gelu_by_erf(x: Tensor) -> Tensor:
    half = x / 2
    return half + half * (x / math.sqrt(2)).erf()


def gelu_by_erfc(x: Tensor) -> Tensor:
    return x * (-x / math.sqrt(2)).erfc() / 2


def gelu_by_upper_tail(x: Tensor) -> Tensor:
    return x - x * (x / math.sqrt(2)).erfc() / 2


def _gelu_tanh_argument(x: Tensor) -> Tensor:
    return x * math.sqrt(2 / math.pi) * (1 + 0.044715 * x.square())


def gelu_tanh_fused(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def gelu_tanh_by_sigmoid(x: Tensor) -> Tensor:
    tanh = 2 * (2 * _gelu_tanh_argument(x)).sigmoid() - 1
    return x * (1 + tanh) / 2


def gelu_tanh_by_exponential(x: Tensor) -> Tensor:
    return x - x / (1 + (2 * _gelu_tanh_argument(x)).exp())


def softplus_by_logaddexp(x: Tensor) -> Tensor:
    return torch.logaddexp(x, torch.zeros_like(x))


def softplus_by_plain_logarithm(x: Tensor) -> Tensor:
    return torch.where(x > 20, x, (1 + x.exp()).log())


def softplus_by_logsigmoid(x: Tensor) -> Tensor:
    return -F.logsigmoid(-x)


def elu_by_expm1(x: Tensor, *, alpha: float) -> Tensor:
    return x.relu() + alpha * x.clamp(max=0).expm1()


def elu_by_subtraction(x: Tensor, *, alpha: float) -> Tensor:
    return torch.where(x > 0, x, alpha * x.exp() - alpha)


def elu_by_tanh(x: Tensor, *, alpha: float) -> Tensor:
    tanh = (x / 2).tanh()
    return torch.where(x > 0, x, 2 * alpha * tanh / (1 - tanh))


# Softmax


def softmax(total: Summation, x: Tensor) -> Tensor:
    exponentials = (x - x.amax(1, keepdim=True)).exp()
    return exponentials / total(exponentials)[:, None]


def softmax_by_logsumexp(x: Tensor) -> Tensor:
    return log_softmax_by_logsumexp(x).exp()


def softmax_in_base_two(x: Tensor) -> Tensor:
    scaled = x * math.log2(math.e)
    powers = (scaled - scaled.amax(1, keepdim=True)).exp2()
    return powers * powers.sum(1, keepdim=True).reciprocal()


def log_softmax(total: Summation, x: Tensor) -> Tensor:
    shifted = x - x.amax(1, keepdim=True)
    return shifted - total(shifted.exp()).log()[:, None]


def log_softmax_by_logsumexp(x: Tensor) -> Tensor:
    return x - x.logsumexp(1, keepdim=True)


# Norms


def rms_norm(total: Summation, x: Tensor, *, eps: float) -> Tensor:
    mean_square = total(x.square().movedim(1, -1)) / x.shape[1]
    return x * (mean_square + eps).rsqrt()[:, None]


def rms_norm_by_hypot(x: Tensor, *, eps: float) -> Tensor:
    rms: Tensor = torch.linalg.vector_norm(x, dim=1, keepdim=True) / math.sqrt(x.shape[1])
    return x / torch.hypot(rms, torch.full_like(rms, math.sqrt(eps)))


def l2_norm(total: Summation, x: Tensor) -> Tensor:
    return x * total(x.square()).rsqrt()[:, None]


def l2_norm_by_rescaling(x: Tensor) -> Tensor:
    scaled = x / x.abs().amax(1, keepdim=True)
    return scaled / scaled.square().sum(1, keepdim=True).sqrt()


def frobenius_norm(total: Summation, x: Tensor) -> Tensor:
    return x / total(x.flatten().square()).sqrt()


def frobenius_norm_by_rescaling(x: Tensor) -> Tensor:
    return l2_norm_by_rescaling(x.reshape(1, -1)).reshape(x.shape)


def layer_norm(total: Summation, x: Tensor, weight: Tensor, bias: Tensor, *, eps: float) -> Tensor:
    rows = x.flatten(1)
    centred = rows - total(rows)[:, None] / rows.shape[1]
    variance = total(centred.square())[:, None] / rows.shape[1]
    return (centred / (variance + eps).sqrt()).reshape(x.shape) * weight + bias


def layer_norm_by_welford(x: Tensor, weight: Tensor, bias: Tensor, *, eps: float) -> Tensor:
    """Welford's update, merging a chunk at a time."""
    count = 0
    mean = m2 = x.new_zeros(len(x), 1)
    for chunk in torch.split(x.flatten(1), CHUNK, dim=1):
        count += chunk.shape[1]
        deviations = chunk - mean
        step = deviations.sum(1, keepdim=True) / count
        mean = mean + step
        earlier = count - chunk.shape[1]
        m2 = m2 + earlier * step.square() + (chunk - mean).square().sum(1, keepdim=True)
    normalised = (x.flatten(1) - mean) * (m2 / count + eps).rsqrt()
    return normalised.reshape(x.shape) * weight + bias


def layer_norm_by_scale_and_shift(x: Tensor, weight: Tensor, bias: Tensor, *, eps: float) -> Tensor:
    variance, mean = torch.var_mean(x, dim=(1, 2, 3), correction=0, keepdim=True)
    scale = weight * (variance + eps).rsqrt()
    return x * scale + (bias - mean * scale)


# Reductions over the middle axis


def sum_reduction(total: Summation, x: Tensor) -> Tensor:
    return total(x.mT)[:, None]


def sum_reduction_by_matmul(x: Tensor) -> Tensor:
    return x.new_ones(1, x.shape[1]) @ x


def mean_reduction(total: Summation, x: Tensor) -> Tensor:
    return total(x.mT) / x.shape[1]


def mean_reduction_dividing_first(x: Tensor) -> Tensor:
    return sequential_sum(x.mT * (1 / x.shape[1]))


def max_by_sorting(x: Tensor) -> Tensor:
    return x.sort(dim=1).values[:, -1]


def max_by_negated_minimum(x: Tensor) -> Tensor:
    return -(-x).amin(1)


def max_by_running_maximum(x: Tensor) -> Tensor:
    return x.cummax(1).values[:, -1]


def argmax_by_stable_sort(x: Tensor) -> Tensor:
    # Adding zero turns -0 into +0, which a radix sort would tell apart.
    return (x + 0.0).argsort(dim=1, descending=True, stable=True)[:, 0]


def argmax_by_least_matching_index(x: Tensor) -> Tensor:
    indices = torch.arange(x.shape[1], device=x.device)[:, None]
    return torch.where(x == x.amax(1, keepdim=True), indices, x.shape[1]).amin(1)


def argmax_by_counting_lesser_prefixes(x: Tensor) -> Tensor:
    running = x.cummax(1).values
    return (running < running[:, -1:]).sum(1)


# Losses


def mse_loss(total: Summation, predictions: Tensor, targets: Tensor) -> Tensor:
    return total((targets - predictions).square().flatten()) / targets.numel()


def mse_loss_by_dot_product(predictions: Tensor, targets: Tensor) -> Tensor:
    errors = (predictions - targets).flatten()
    return errors.dot(errors / len(errors))


def huber_loss(total: Summation, predictions: Tensor, targets: Tensor) -> Tensor:
    distances = (targets - predictions).abs().flatten()
    clipped = distances.clamp(max=1)
    return total(clipped * (distances - clipped / 2)) / len(distances)


def huber_loss_by_parts(predictions: Tensor, targets: Tensor) -> Tensor:
    distances = (predictions - targets).abs()
    return distances.clamp(max=1).square().mean() / 2 + (distances - 1).relu().mean()


# Pooling


def _windows(padded: Tensor, dim: int, size: int, stride: int, dilation: int = 1) -> Tensor:
    """The windows along `dim`, with their elements on a new last axis."""
    return padded.unfold(dim, dilation * (size - 1) + 1, stride)[..., ::dilation]


def max_pool2d_by_windows(x: Tensor, *, kernel_size: int, stride: int, padding: int, dilation: int) -> Tensor:
    padded = F.pad(x, [padding] * 4, value=-math.inf)
    strips = _windows(padded, 2, kernel_size, stride, dilation)
    return _windows(strips, 3, kernel_size, stride, dilation).amax((-2, -1))


def max_pool2d_axis_by_axis(
    x: Tensor, *, kernel_size: int, stride: int, padding: int, dilation: int
) -> Tensor:
    for _ in range(2):
        pooled = F.max_pool1d(x.flatten(0, 1), kernel_size, stride, padding, dilation)
        x = torch.unflatten(pooled, 0, x.shape[:2]).mT
    return x


def max_pool2d_by_sorting(x: Tensor, *, kernel_size: int, stride: int, padding: int, dilation: int) -> Tensor:
    x = F.pad(x, [padding] * 4, value=torch.finfo(x.dtype).min)
    for dim in (2, 3):
        x = _windows(x, dim, kernel_size, stride, dilation).sort().values[..., -1]
    return x


def avg_pool1d(total: Summation, x: Tensor, *, kernel_size: int, stride: int, padding: int) -> Tensor:
    return total(_windows(F.pad(x, [padding] * 2), 2, kernel_size, stride)) / kernel_size


def avg_pool1d_by_matmul(x: Tensor, *, kernel_size: int, stride: int, padding: int) -> Tensor:
    box_filter = x.new_full((kernel_size,), 1 / kernel_size)
    return _windows(F.pad(x, [padding] * 2), 2, kernel_size, stride) @ box_filter


# Matrix products


def matmul(total: Summation, a: Tensor, b: Tensor) -> Tensor:
    # A few rows at a time, to bound the memory that the products take.
    rows_per_step = max(1, 2 ** (26 if a.is_cuda else 22) // b.numel())
    return torch.cat([total(rows[:, None, :] * b.T) for rows in torch.split(a, rows_per_step)])


def matmul_transposed(a: Tensor, b: Tensor) -> Tensor:
    return (b.T.contiguous() @ a.T.contiguous()).T


def matmul_by_even_and_odd_terms(a: Tensor, b: Tensor) -> Tensor:
    return a[:, 0::2] @ b[0::2] + a[:, 1::2] @ b[1::2]


# Convolution


def _patches(x: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
    """Indexed by image, output row, output column, input channel, filter row and filter column."""
    strips = _windows(F.pad(x, [padding] * 4), 2, weight.shape[2], stride)
    return _windows(strips, 3, weight.shape[3], stride).movedim(1, 3)


def _with_bias(channels_last: Tensor, bias: Tensor | None) -> Tensor:
    return (channels_last if bias is None else channels_last + bias).movedim(3, 1)


def _taps(patches: Tensor, weight: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For each position in the filter, the shifted input and the matrix that mixes its channels."""
    for row, col in itertools.product(*map(range, weight.shape[2:])):
        yield patches[..., row, col], weight[..., row, col].T


def conv2d(
    total: Summation, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, stride: int, padding: int
) -> Tensor:
    patches = _patches(x, weight, stride, padding)
    product = matmul(total, patches.flatten(3).flatten(0, 2), weight.flatten(1).T)
    return _with_bias(torch.unflatten(product, 0, patches.shape[:3]), bias)


def conv2d_by_matmul(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, stride: int, padding: int
) -> Tensor:
    return _with_bias(_patches(x, weight, stride, padding).flatten(3) @ weight.flatten(1).T, bias)


def conv2d_by_shifted_sums(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, stride: int, padding: int
) -> Tensor:
    """Starts from the bias, where the others add it last."""
    y = x.new_zeros(()) if bias is None else bias
    for shifted, mixing in _taps(_patches(x, weight, stride, padding), weight):
        y = y + shifted @ mixing
    return y.movedim(3, 1)


_MATMULS: list[Implementation] = [*in_every_order(matmul), matmul_transposed, matmul_by_even_and_odd_terms]
_CONVOLUTIONS: list[Implementation] = [*in_every_order(conv2d), conv2d_by_matmul, conv2d_by_shifted_sums]

INDEPENDENT: dict[str, list[Implementation]] = {
    "relu": [relu_by_selection, relu_by_masking, relu_by_absolute_value],
    "leaky_relu": [leaky_relu_by_clamps, leaky_relu_by_interpolation, leaky_relu_by_absolute_value],
    "sigmoid": [sigmoid_by_reciprocal, sigmoid_by_tanh, sigmoid_by_logarithm],
    "swish": [swish_fused, swish_by_division, swish_by_tanh],
    "softsign": [softsign_by_reciprocal, softsign_by_complement, softsign_by_inverse],
    "hardtanh": [hardtanh_by_selection, hardtanh_by_division, hardtanh_by_relus],
    "gelu": [gelu_by_erf, gelu_by_erfc, gelu_by_upper_tail],
    "gelu_tanh": [gelu_tanh_fused, gelu_tanh_by_sigmoid, gelu_tanh_by_exponential],
    "softplus": [softplus_by_logaddexp, softplus_by_plain_logarithm, softplus_by_logsigmoid],
    "elu": [elu_by_expm1, elu_by_subtraction, elu_by_tanh],
    "softmax": [*in_every_order(softmax), softmax_by_logsumexp, softmax_in_base_two],
    "log_softmax": [*in_every_order(log_softmax), log_softmax_by_logsumexp],
    "rms_norm": [*in_every_order(rms_norm), rms_norm_by_hypot],
    "l2_norm": [*in_every_order(l2_norm), l2_norm_by_rescaling],
    "frobenius_norm": [*in_every_order(frobenius_norm), frobenius_norm_by_rescaling],
    "layer_norm": [*in_every_order(layer_norm), layer_norm_by_welford, layer_norm_by_scale_and_shift],
    "sum_reduction": [*in_every_order(sum_reduction), sum_reduction_by_matmul],
    "mean_reduction": [*in_every_order(mean_reduction), mean_reduction_dividing_first],
    "max_reduction": [max_by_sorting, max_by_negated_minimum, max_by_running_maximum],
    "argmax": [argmax_by_stable_sort, argmax_by_least_matching_index, argmax_by_counting_lesser_prefixes],
    "cumsum": [sequential_scan, doubling_scan, chunked_scan],
    "mse_loss": [*in_every_order(mse_loss), mse_loss_by_dot_product],
    "huber_loss": [*in_every_order(huber_loss), huber_loss_by_parts],
    "max_pool2d": [max_pool2d_by_windows, max_pool2d_axis_by_axis, max_pool2d_by_sorting],
    "avg_pool1d": [*in_every_order(avg_pool1d), avg_pool1d_by_matmul],
    "matmul": _MATMULS,
    "split_k_matmul": _MATMULS,
    "conv2d": _CONVOLUTIONS,
    "conv2d_no_bias": _CONVOLUTIONS,
}
