"""Cases for what surrounds a resize or a selection in a model."""

from math import inf, nan

import torch
import torch.nn.functional as F
from torch import nn

from support import Net, floats

from .table import AWKWARD_ROWS, BYTES, HALF_TOLERANCE, LARGE, between, case, integers, module_case, settled

# Convolution, matrix products and norms

module_case(
    "conv2d",
    nn.Sequential(
        nn.Conv2d(4, 8, 3, stride=2, padding=1),
        nn.Conv2d(8, 8, (3, 1), padding=(2, 0), dilation=2, groups=8, bias=False),
        nn.Conv2d(8, 4, 3, padding="same", groups=2),
    ),
    floats(2, 4, 9, 11),
)
module_case(
    "conv1d_and_conv3d",
    Net(lambda x, y, one, three: (one(x), three(y)), one=nn.Conv1d(2, 3, 3, 2, 1), three=nn.Conv3d(2, 3, 2, padding=1)),
    floats(2, 2, 9),
    floats(1, 2, 3, 4, 5),
)
module_case(
    "batch_norm_folded_and_alone",
    Net(
        lambda x, conv, first, second: (first(conv(x)).relu(), second(x)),
        conv=nn.Conv2d(3, 4, 1),
        first=settled(nn.BatchNorm2d(4)),
        second=settled(nn.BatchNorm2d(3, affine=False)),
    ),
    floats(2, 3, 4, 5),
)
module_case(
    "batch_norm_of_a_shared_convolution",
    Net(lambda x, conv, norm: norm(y := conv(x)) + y, conv=nn.Conv2d(3, 4, 1), norm=settled(nn.BatchNorm2d(4))),
    floats(2, 3, 4, 5),
)
module_case(
    "classifier_with_a_dynamic_batch",
    nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(True), nn.Dropout(), nn.Flatten(), nn.Linear(48, 4), nn.BatchNorm1d(4)),
    floats(1, 2, 6, 6),
    max_batch_size=32,
    also=[[floats(15, 2, 6, 6)], [floats(32, 2, 6, 6)]],
)
module_case("layer_norm", settled(nn.LayerNorm(6)), floats(2, 3, 6), **between((1, 1, 6), (4, 5, 6)))
module_case(
    "layer_norm_whose_squares_overflow_half",
    Net(lambda x, linear, norm: norm(linear(x) * 1000), linear=nn.Linear(16, 16), norm=nn.LayerNorm(16)),
    floats(2, 3, 16),
    fp16_mode=True,
    tolerance=HALF_TOLERANCE,
)
module_case(
    "classifier_under_fp16_mode",
    nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 8)),
    floats(2, 16, 2, 2),
    fp16_mode=True,
    tolerance=HALF_TOLERANCE,
)
module_case(
    "half_model",
    nn.Sequential(nn.Conv2d(3, 8, 1), settled(nn.BatchNorm2d(8)), nn.ReLU(), nn.Softmax(1)).half(),
    floats(1, 3, 4, 4).half(),
    tolerance=HALF_TOLERANCE,
)


@case(floats(2, 3, 4), floats(4, 5), floats(5))
def matrix_products(x, matrix, bias):
    return x @ matrix, x @ x.transpose(1, 2), torch.addmm(bias, x[0], matrix, beta=0.5, alpha=2)


@case(floats(2, 3, 4), **between((1, 1, 4), (3, 5, 4)))
def matrix_products_dynamic(x):
    weight = torch.arange(8.0, device=x.device).view(2, 4) / 8
    return F.linear(x, weight), x @ weight[0], x @ x.mT, torch.matmul(weight, x.mT)


# Pooling


@case(floats(2, 2, 8, 7))
def max_pooling(x):
    rounded_up = [F.max_pool2d(x, 3, 2, ceil_mode=True), F.max_pool2d(x, 2, 2, 1, ceil_mode=True)]
    return F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x[0], (2, 3)), rounded_up


@case(floats(2, 2, 8, 7))
def average_pooling(x):
    padded = [F.avg_pool2d(x, 3, 2, 1, count_include_pad=counts) for counts in (True, False)]
    return padded, F.avg_pool2d(x, 2, ceil_mode=True), F.avg_pool2d(x, 3, 2, 1, True, False)


@case(floats(2, 2, 8, 6))
def adaptive_average_pooling(x):
    return [F.adaptive_avg_pool2d(x, size) for size in (1, (4, 2), (1, None))]


@case(floats(1, 2, 8, 8), **between((1, 2, 4, 4), (2, 2, 16, 16), (1, 2, 7, 11)))
def pooling_dynamic(x):
    return F.max_pool2d(x, 3, 2, ceil_mode=True).flatten(1), F.adaptive_avg_pool2d(x, 1)


# Element by element


@case(floats(4, 25) * 3)
def activations(x):
    functions = [F.relu, F.relu6, F.hardtanh, F.hardsigmoid, F.hardswish, F.silu, F.gelu, torch.sigmoid, torch.tanh]
    return [function(x) for function in functions], F.leaky_relu(x, 0.2), F.gelu(x, approximate="tanh")


@case(floats(3, 4, 5) * 60)
def softmax(x):
    return x.softmax(1), x.log_softmax(-1), x[0, 0].softmax(0)


@case(floats(3, 4), floats(4))
def float_arithmetic(x, y):
    return x + y, torch.sub(x, y, alpha=2), torch.add(x, 1.5, alpha=3), 1 - x, x * y, x / (y + 3), -x, x.abs(), 2 / y


@case(floats(3, 8).abs() + 0.1)
def float_functions(x):
    functions = [
        torch.exp,
        torch.log,
        torch.sqrt,
        torch.rsqrt,
        torch.erf,
        torch.sin,
        torch.cos,
        torch.floor,
        torch.ceil,
    ]
    return [function(x) for function in functions], [x**power for power in (2, 3, 0.5, 1.7)]


@case(torch.tensor([nan, -inf, inf, 0.0, -3.0, 0.25, 9.0]), torch.tensor([1.0, nan, 2.0, 0.0, -4.0, inf, 1.0]))
def clamps_let_nan_through(x, y):
    return x.clamp(-1, 1), x.clamp(min=0), x.clamp_max(y), torch.maximum(x, y), torch.minimum(x, y)


@case(integers(3, 10), integers(10, low=1, dtype=torch.int32))
def integer_arithmetic(n, m):
    return n + m, m * 3 - 1, -n, n.abs(), n.clamp(-5, 7), n.relu(), n / m, n * 0.5, n**2


@case(torch.tensor([-(2**30) - 1, -15, -14, -1, 0, 6, 7, 2**24 + 1, 2**30 + 3]), integers(9, low=-9, high=-1))
def integer_division_rounds_down(n, m):
    return n // 7, n % 7, n // m, n % m, torch.div(n, 2, rounding_mode="floor")


@case(LARGE, LARGE.flip(0) // 3)
def integers_that_float32_would_round(n, m):
    moved = n.t(), n[1:, ::2], torch.cat([n, m])
    return n + m, n - m, m * 3, -n, n.abs(), torch.maximum(n, m), torch.minimum(n, m), moved


@case(BYTES)
def bytes_wrap_around(x):
    return x + 200, x * x, 3 - x, x > 127, x.sum(1), x.int() * 2, x.half(), x.t(), x.float() / 255


@case(torch.tensor([-2.7, -0.5, 0.0, 0.5, 1.5, 2.5, 255.9]), torch.tensor([-1, 0, 1, 255, 256, 300, 2**24 + 1]))
def casts(x, n):
    return (
        x.long(),
        x.int(),
        x.bool(),
        x.abs().byte(),
        x.half(),
        n.byte(),
        n.bool(),
        n.float(),
        n.int(),
        (x > 0).float(),
    )


@case(torch.tensor([nan, 1.0, 2.0, inf, -0.0]), torch.tensor([nan, 2.0, 1.0, inf, 0.0]))
def comparisons(x, y):
    return x == y, x != y, x < y, x <= y, x > 1, x >= 1, x.isnan(), x != x


@case(floats(4, 5) > 0, floats(5) > 0)
def logic(p, q):
    return p & q, p | q, p ^ q, ~p, p == q, p + q, p * q, torch.where(p, q, ~q), p.any(1), p.all(0), p.sum()


@case(floats(4, 5), floats(5) > 0)
def masks(x, mask):
    return torch.where(mask, x, 2 * x), torch.where(x > 0, 1, 0), x.masked_fill(mask, -inf), x * mask


@case(AWKWARD_ROWS, tolerance=0)
def infinite_constants(x):
    filled = x.masked_fill(x > 0, -inf), F.pad(x, (1, 0), value=inf), torch.full_like(x, -inf)
    return filled, x == -inf, x < inf, x.clamp(max=inf), torch.where(x > 0, x - inf, x)


module_case("infinite_constants_in_half", infinite_constants, AWKWARD_ROWS.half(), tolerance=0)


@case(floats(2, 4), tolerance=0, **between((1, 4), (3, 4)))
def infinite_constants_dynamic(x):
    return x.masked_fill(x > 0, -inf), torch.full_like(x, inf)


@case(floats(), torch.tensor(7))
def tensors_with_no_axes(x, n):
    return x.relu(), x.exp(), x.softmax(0), x.clamp(-1, 1), ~(x > 0), x.isnan(), x.long(), n * n, n.sum(), n.byte()


@case(floats(3, 4))
def ops_that_torch_decomposes(x):
    return torch.addcmul(x, x, x, value=0.5), x.flatten().view(1, 4, 1, 3).sum(2).square(), F.softsign(x)


# Reductions


@case(floats(3, 4, 5))
def reductions(x):
    spreads = x.var(1), torch.var_mean(x, (0, 2), correction=0, keepdim=True)
    return x.sum(), x.sum((0, -1), keepdim=True), x.mean(1), x.amax((1, 2)), x.min(), spreads


@case(integers(3, 50, low=2**24, high=2**25), torch.tensor([[2**31 - 1, 2**31 - 2], [-(2**31), 1 - 2**31]]).int())
def integer_reductions(n, ends):
    return n.sum(1), (-n).sum(0, keepdim=True), n.amax(0), n.min(), ends.amax(1), ends.amin(1)


@case(integers(1, 400, 401, low=200, high=256, dtype=torch.uint8), LARGE)
def integer_sums_over_several_axes(image, n):
    return image.sum(), image.sum((1, 2), keepdim=True), (image > 227).sum(), n.sum(dtype=torch.int32)


@case(AWKWARD_ROWS, tolerance=0)
def extremes_let_nan_through(x):
    return x.amax(1), x.amin(1)


module_case(
    "sum_that_overflows_half",
    Net(lambda x, conv: conv(x).abs().sum((2, 3)), conv=nn.Conv2d(1, 2, 1)),
    floats(1, 1, 64, 64) * 300,
    fp16_mode=True,
    tolerance=HALF_TOLERANCE,
)
module_case(
    "coordinates_stay_in_float32",
    Net(
        lambda x, conv, grid: conv(x).sigmoid() + grid - 3000, conv=nn.Conv2d(1, 1, 1), grid=torch.arange(3000.0, 3008)
    ),
    floats(1, 1, 2, 8),
    fp16_mode=True,
    tolerance=HALF_TOLERANCE,
)
module_case(
    "scalars_beyond_half",
    Net(lambda x, conv: conv(x) * 1e6 * 1e-6, conv=nn.Conv2d(1, 1, 1)),
    floats(1, 1, 2, 8),
    fp16_mode=True,
    tolerance=HALF_TOLERANCE,
)


# Layout


@case(floats(2, 1, 3, 4), tolerance=0)
def reshapes(x):
    turned = x.permute(3, 0, -2, 1), x.transpose(0, 2).reshape(6, 4), x[0, 0].t()
    return turned, x.squeeze(), x.squeeze(1), x.unsqueeze(-1), x.expand(5, 2, 2, 3, 4), x.detach().clone()


@case(floats(4, 5, 6), tolerance=0)
def slices(x):
    return x[1], x[..., -1], x[:, 1::2], x[-3:, :-1, 2:100], x[:, None, -100:2], x[:, 3:3], x[1, 2, 3]


@case(floats(4, 6), integers(4, 2), tolerance=0)
def joins_and_splits(x, n):
    joined = torch.cat([x, n, x[:, :0]], -1), torch.stack([x, -x], 1), F.pad(x, (2, 0, 1, 3), value=-1.5)
    return joined, x.split(4, 1), x.split([1, 3]), x.chunk(2), x.unbind(0)


@case(floats(3, 4) > 0)
def layout_of_bools(p):
    return p.t(), p[1:, ::2], torch.cat([p, ~p]), p.reshape(-1), p[:1].expand(2, 4), p.max(1)


@case(floats(2, 6, 4), tolerance=0, **between((1, 6, 3), (5, 6, 9)))
def layout_dynamic(x):
    batch, channels, width = x.shape
    shuffled = x.view(batch, 2, channels // 2, width).transpose(1, 2).reshape(batch, -1)
    sliced = x[..., 1:-1], x[..., -2:], x[-1], x[..., : width // 2], x[..., : (width * 2) // 3]
    return shuffled, sliced, x[:, :1].expand(-1, 3, -1), torch.cat([x, x]), F.pad(x, (1, 2))


@case(floats(2, 4, 5))
def writes_in_place(x):
    y = x * 2
    view = y[:, 1:3]
    y += 1
    y[0] = x[1]
    y[..., -1] = 7
    y[:, :2].mul_(3)
    z = torch.zeros_like(x)
    z[:, 2:] = view
    filled = x.new_empty(2, 5)
    filled[0], filled[1] = x[0, 0], x[1, 1]
    return y, view, z.relu_(), x.clone().zero_(), filled


@case(floats(2, 3, 4), **between((1, 3, 2), (4, 3, 9)))
def sizes_as_numbers(x):
    batch, _, width = x.shape
    ranges = torch.arange(width, device=x.device), torch.arange(1, 2 * width, 2, device=x.device) / width
    filled = x.new_ones(batch, 2), torch.full((batch,), 7, device=x.device), torch.zeros(width, device=x.device)
    return x / width, x * width**-0.5, x + batch % 2, ranges, filled, torch.full_like(x, 0.5), torch.ones_like(x)


@case(floats(3), torch.tensor([1, 2, 3]))
def constants(x, n):
    table = torch.tensor([[1.0], [2.0]], device=x.device)
    table += 1
    return x * table.cumsum(0), n + torch.arange(3, device=x.device), table, torch.tensor([True], device=x.device)


# The boundary


@case(floats(3), floats(3).half(), integers(3), integers(3, dtype=torch.int32), BYTES, floats(3) > 0, tolerance=0)
def every_dtype_passes_through(*inputs):
    return inputs


@case(floats(2, 4), floats(2, 4), floats(3))
def repeated_outputs_and_an_unused_input(x, y, unused):
    difference = x - y
    return y, difference, difference


@case({"image": floats(2, 3), "meta": {"range": [floats(3), floats(3)], "gain": 2}}, None)
def nested_inputs_and_outputs(batch, nothing):
    low, high = batch["meta"]["range"]
    scaled = batch["image"] * high * batch["meta"]["gain"] - low
    return [{"scores": scaled, "labels": scaled.argmax(1), "extra": (None, "text", 3)}]
