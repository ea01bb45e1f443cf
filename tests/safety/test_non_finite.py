"""NaN and infinities come out as in eager, or the call that meets them fails."""

from math import inf, nan

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch2trt
from support import (
    DEVICE,
    Net,
    as_module,
    assert_matches_eager,
    assert_points_at,
    assert_same,
    convert,
    floats,
    layer_types,
    needs_half,
    on_device,
    refusal,
    runner,
)
from torch2trt.trt_module import engine_of

SOURCES = {
    "a mask": lambda x: x.masked_fill(x < 0, -inf),
    "a choice": lambda x: torch.where(x < 0, nan, x),
    "a table": lambda x: x + torch.tensor([0, 0, -inf, -inf, 0], device=x.device),
    "padding": lambda x: F.pad(x[..., 2:], (2, 0), value=inf),
    "a logarithm": lambda x: x.relu().log(),
    "an inverse": lambda x: 1 / x.relu(),
    "a division": lambda x: x / x.relu(),
    "a table with 0": lambda x: x / torch.tensor([1, 0, 0, 1, 1], device=x.device),
    "a root": lambda x: x**0.5,
    "an exponential": lambda x: (-200 * x).exp(),
    "a shifted pole": lambda x: 1 / (x.round() * 3 + 3).abs(),
    "a code for holes": lambda x: x.masked_fill((x * 0.5).round() + 65535 == 65534, nan),
    "further back": lambda x: (torch.cat([x.relu().log(), x], 1).flip(3) * 2)[:, 1:],
}
FINITE = {
    "normalised": lambda x: (x - 0.4) / 0.2,
    "by a table": lambda x: x / torch.tensor([1, 2, 3, 4, 5], device=x.device),
    "squared": lambda x: x**2,
    "compared": lambda x: x * (x.log() > 0),
    "a norm by hand": lambda x: x / ((x - x.mean(1, keepdim=True)).pow(2).mean(1, keepdim=True) + 1e-2).sqrt(),
    "RMS": lambda x: x * ((x * x).mean(-1, keepdim=True) + 1e-6).rsqrt(),
    "unit vectors": lambda x: F.normalize(x),
    "softplus": lambda x: F.softplus(x),
    "a sigmoid by hand": lambda x: 1 / (1 + (-x).exp()),
    "a guarded logarithm": lambda x: torch.where(x > 0, x.log(), 0),
    "a clamped logarithm": lambda x: x.clamp(min=1e-3).log(),
    "cleaned": lambda x: x.sqrt().nan_to_num(),
    "a causal mask": lambda x: x.masked_fill(torch.ones(4, 5, device=x.device).triu(1) > 0, -inf).softmax(-1),
    "padded for pooling": lambda x: F.max_pool2d(F.pad(x, (0, 1, 0, 1), value=-inf), 2, 1),
}
LOSING = {
    "relu": F.relu,
    "relu6": F.relu6,
    "hardtanh": lambda x: F.hardtanh(x, 0.5, 1),
    "hardsigmoid": F.hardsigmoid,
    "hardswish": F.hardswish,
    "max pooling": lambda x: F.max_pool2d(x, 2, 1),
    "padded max pooling": lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "max pooling in 3-D": lambda x: F.max_pool3d(x[None], 2),
    "bilinear": lambda x: enlarged(x),
    "bicubic": lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"),
}
FAITHFUL = {
    "activations": lambda x: [f(x) for f in (F.leaky_relu, F.elu, F.selu, F.silu, F.mish, F.softplus)],
    "saturating": lambda x: [x.sigmoid(), x.tanh()],
    "gelu": lambda x: [F.gelu(x), F.gelu(x, approximate="tanh")],
    "prelu": lambda x: F.prelu(x, torch.tensor([0.25, -1], device=x.device, dtype=x.dtype)),
    "softmax": lambda x: [x.softmax(-1), x.softmax(1), x.log_softmax(-1)],
    "averages": lambda x: [F.avg_pool2d(x, 2), F.avg_pool2d(x, 3, 1, 1), F.adaptive_avg_pool2d(x, 1), x.mean(-1)],
    "reductions": lambda x: [x.sum(-1), x.prod(-1), x.amax(-1), x.amin(2), x.cumsum(-1), x.norm(dim=-1), x.var(-1)],
    "norms": lambda x: [F.layer_norm(x, x.shape[-1:]), F.group_norm(x, 2)],
    "rounding": lambda x: [x.floor(), x.ceil(), x.round(), x.abs(), -x, x.clamp(-1, 1), x.erf(), x.exp(), x.atan()],
    "cancelling": lambda x: [x - x, x * 0, x / x],
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "a product of inputs": lambda x: x @ x.flip(2).mT,
}
PRODUCTS = {
    "1x1": lambda: nn.Conv2d(2, 3, 1),
    "3x3": lambda: nn.Conv2d(2, 3, 3, padding=1),
    "depthwise": lambda: nn.Conv2d(2, 2, 2, stride=2, groups=2),
    "transposed": lambda: nn.ConvTranspose2d(2, 2, 2, stride=2),
    "linear": lambda: nn.Linear(8, 3),
}
GROUPS = {  # TensorRT 8 cannot keep float32 values from rounding in a much larger region
    "clipping and blending": ["relu", "relu6", "hardtanh", "hardsigmoid", "hardswish", "bilinear", "bicubic"],
    "pooling": ["max pooling", "padded max pooling", "max pooling in 3-D"],
    "convolutions": ["1x1", "3x3"],
    "depthwise and transposed": ["depthwise", "transposed"],
    "linear": ["linear"],
}


def enlarged(x):
    return F.interpolate(x, (7, 15), mode="bilinear")


def with_holes(dtype=torch.float32):
    """Each kind alone, a window of nothing but -inf, and a row where the infinities meet."""
    torch.manual_seed(0)
    x = floats(2, 2, 8, 8)
    x[0, 0, 0, 0], x[0, 0, 3, 6], x[0, 1, 5:, :3], x[1, 0, 7, 6], x[1, 0, 7, 7] = nan, inf, -inf, inf, -inf
    return x.to(DEVICE, dtype)


def exact_products(model, *inputs):
    """cuDNN's Winograd kernels spread NaN over whole tiles."""
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=False):
        return model(*inputs)


def test_a_model_that_makes_them_gets_eagers_whatever_its_sample(plugins):
    def forward(x):
        made = [source(x) for source in SOURCES.values()]
        return [[enlarged(y), F.relu6(y), F.max_pool2d(y, 2)] for y in made]

    x = on_device(floats(1, 2, 4, 5))
    assert not any(source(x).isfinite().all() for source in SOURCES.values())
    converted = convert(forward, torch.ones_like(x), plugins=plugins, verify=False)
    assert_same(runner(converted)(x), forward(x), 1e-4)
    assert [route.route for route in converted.routes] == ["plugin" if plugins else "exact-layers"] * len(SOURCES)


def test_the_route_names_the_line_that_makes_them():
    def forward(x):
        depth = 1 / x
        return enlarged(depth + 1)

    (route,) = convert(forward, floats(1, 2, 4, 5)).routes
    assert f"may come from reciprocal in {__file__} line {forward.__code__.co_firstlineno + 1}" in route.reason


def test_a_sample_that_has_them_decides_for_its_own_input():
    def forward(scores, image):
        return enlarged(scores), enlarged(image)

    inputs = on_device([SOURCES["a mask"](floats(1, 2, 4, 5)), floats(1, 2, 4, 5)])
    converted = convert(forward, *inputs)
    assert_same(runner(converted)(*inputs), forward(*inputs), 1e-5)
    assert [route.route for route in converted.routes] == ["exact-layers", "layer"]
    assert "may come from the sample" in converted.routes[0].reason
    with pytest.raises(ValueError, match="input_1 holds -inf"):
        runner(converted)(inputs[0], inputs[0])


def test_what_stays_finite_keeps_the_plain_layers():
    def forward(x, conv):
        finite = [source(x) for source in FINITE.values()]
        return [enlarged(y) for y in finite], conv(torch.cat(finite)), F.interpolate(SOURCES["a mask"](x), (7, 15))

    converted = assert_matches_eager(Net(forward, conv=nn.Conv2d(2, 1, 1)), floats(1, 2, 4, 5))
    assert layer_types(converted).count("RESIZE") == len(FINITE) + 1
    assert layer_types(converted).count("CONVOLUTION") == 1
    assert not engine_of(converted).signature.index_sites


def test_no_rewrite_moves_such_a_resize():
    def forward(x, conv):
        masked = SOURCES["a mask"](x)
        return conv(enlarged(masked)), x + F.interpolate(masked[:, :, :1, :1], (4, 5), mode="bicubic")

    model, x = as_module(Net(forward, conv=nn.Conv2d(2, 1, 1))), on_device(floats(1, 2, 4, 5))
    x[0, :, 0, 0] = -1
    converted = convert(model, x)
    assert_same(runner(converted)(x), exact_products(model, x), 1e-5)
    assert [route.route for route in converted.routes] == ["exact-layers"] * 2


@pytest.mark.parametrize("name", [*LOSING, *PRODUCTS])
def test_an_input_that_a_layer_would_lose_them_from_is_checked(name):
    model = LOSING[name] if name in LOSING else PRODUCTS[name]()
    assert engine_of(convert(model, floats(2, 2, 8, 8), verify=False)).signature.limits.keys() == {"input_0"}


@pytest.mark.parametrize(
    ("dtype", "fp16_mode", "tolerance"),
    [
        (torch.float32, False, 1e-5),
        (torch.float32, True, 1e-2),
        pytest.param(torch.half, False, 2e-2, marks=needs_half),
    ],
)
@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.filterwarnings("error:.*tries again")
def test_a_sample_that_has_them_gets_exact_forms(dtype, fp16_mode, tolerance, group):
    def forward(x, products):
        return [(LOSING[name] if name in LOSING else products[name])(x) for name in GROUPS[group]]

    model = as_module(Net(forward, products=nn.ModuleDict({name: make() for name, make in PRODUCTS.items()}))).to(dtype)
    with torch.no_grad():
        model.products["1x1"].weight[0, 0] = 0  # times an infinity, that is NaN
    converted = convert(model, with_holes(dtype), fp16_mode=fp16_mode, verify=False)
    for x in (with_holes(dtype), with_holes(dtype).flip(0, 3), with_holes(dtype).nan_to_num(0, 0, 0)):
        assert_same(runner(converted)(x), exact_products(model, x), tolerance)


@pytest.mark.parametrize("name", FAITHFUL)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), pytest.param(torch.half, 2e-2, marks=pytest.mark.gpu)]
)
def test_other_layers_carry_them_as_they_are(name, dtype, tolerance, monkeypatch):
    converted = convert(FAITHFUL[name], floats(2, 2, 8, 8).to(dtype), verify=False)
    assert dtype == torch.half or not engine_of(converted).signature.limits
    engine_of(converted).signature.limits.clear()
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # on some CPUs its gelu of an infinity is NaN
    assert_same(runner(converted)(with_holes(dtype)), FAITHFUL[name](with_holes(dtype)), tolerance)


@pytest.mark.parametrize("fp16_mode", [False, True])
@pytest.mark.filterwarnings("error:(?s).*(differs from eager|tries again)")
def test_a_depth_frame_with_holes_fails_until_the_sample_has_some(fp16_mode):
    layers = nn.Conv2d(1, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 32, 3), nn.ReLU()
    model, frame = as_module(nn.Sequential(*layers)), on_device(torch.rand(1, 1, 48, 64))
    holed = frame.clone()
    holed[..., 10:13, 20:22] = nan
    options = {"fp16_mode": fp16_mode, "input_names": ["depth"]}
    converted = convert(model, frame, **options)
    with pytest.raises(ValueError, match=r"depth holds nan, .*Convert the model on a sample that has such values"):
        runner(converted)(holed)
    tolerance = 1e-2 if fp16_mode else 1e-5
    assert_same(runner(converted)(frame), exact_products(model, frame), tolerance)
    converted = convert(model, holed, **options)
    for x in (holed, holed.flip(3), frame):
        assert_same(runner(converted)(x), exact_products(model, x), tolerance)


def test_a_model_that_fills_its_holes_keeps_its_plain_layers():
    model = as_module(Net(lambda x, conv: conv(torch.where(x.isnan(), 0, x)).relu(), conv=nn.Conv2d(2, 2, 3)))
    holed = with_holes().nan_to_num(nan, 0, 0)
    converted = convert(model, holed)
    assert layer_types(converted).count("CONVOLUTION") == 1 and not engine_of(converted).signature.index_sites
    assert_same(runner(converted)(holed.flip(2)), model(holed.flip(2)), 1e-5)
    with pytest.raises(ValueError, match="holds inf and -inf"):
        runner(converted)(with_holes())


def test_a_model_that_begins_by_replacing_them_takes_them_whatever_its_sample():
    def forward(x, y, conv):
        return conv(x.nan_to_num(0).clamp(-9, 9)), conv(y.nan_to_num(0))

    model = as_module(Net(forward, conv=nn.Conv2d(2, 2, 3)))
    converted = convert(model, torch.ones(2, 2, 8, 8), torch.ones(2, 2, 8, 8))
    inputs = with_holes(), with_holes().nan_to_num(nan, 0, 0)
    assert_same(runner(converted)(*inputs), model(*inputs), 1e-5)
    with pytest.raises(ValueError, match="input_1 holds inf"):  # which would become float32's largest number
        runner(converted)(with_holes(), with_holes())


def test_those_that_only_a_length_of_1_makes_are_kept():
    def forward(x):
        return F.relu6(x + torch.arange(x.shape[1], device=x.device) / (x.shape[1] - 1))

    assert_matches_eager(forward, floats(2, 4), also=[[floats(2, 1)]], min_shapes=[(2, 1)], max_shapes=[(2, 8)])


def test_a_custom_converters_layers_are_kept_from_them():
    @torch2trt.tensorrt_converter("torch.nn.functional.relu")
    def rectified(ctx):
        layer = ctx.network.add_activation(ctx.method_args[0]._trt, torch2trt.trt.ActivationType.RELU)
        ctx.method_return._trt = layer.get_output(0)

    with pytest.raises(ValueError, match="holds nan"):
        runner(convert(lambda x: F.relu(x), floats(2, 2, 8, 8)))(with_holes())
    with pytest.raises(ValueError, match="This input makes NaN"):
        runner(convert(lambda x: F.relu(x.sqrt()), torch.rand(4)))(on_device(floats(4)))


class Root(torch.autograd.Function):
    """As with an extension's kernel, torch sees only that a tensor is made."""

    @staticmethod
    def forward(ctx, x):
        with np.errstate(invalid="ignore"):
            return torch.from_numpy(np.sqrt(x.cpu().numpy())).to(x.device)


@pytest.mark.parametrize("root", [lambda x: x.sqrt(), lambda x: Root.apply(x)], ids=["in torch", "unseen"])
def test_those_that_a_custom_converters_function_makes_are_not_lost_after_it(root):
    @torch2trt.tensorrt_converter(root)
    def convert_root(ctx):
        layer = ctx.network.add_unary(ctx.method_args[0]._trt, torch2trt.trt.UnaryOperation.SQRT)
        ctx.method_return._trt = layer.get_output(0)

    x, model = on_device(floats(1, 2, 4, 4)), as_module(nn.Sequential(Net(root), nn.ReLU6()))
    assert_same(runner(convert(model, x.abs()))(x), model(x), 1e-5)
    with pytest.raises(ValueError, match="This input makes NaN"):
        runner(convert(model.append(nn.Conv2d(2, 2, 1)), x.abs()))(x)


def test_a_custom_converters_function_that_can_make_none_costs_nothing():
    def sixth(x):
        return x**2 / 6

    @torch2trt.tensorrt_converter(sixth)
    def convert_sixth(ctx):
        ctx.method_return._trt = ctx.network.add_identity(ctx.method_args[0]._trt).get_output(0)

    converted = convert(nn.Sequential(Net(sixth), nn.ReLU(), nn.Conv2d(2, 2, 1)), floats(1, 2, 4, 4), verify=False)
    assert "SELECT" not in layer_types(converted) and not engine_of(converted).signature.index_sites


@pytest.mark.parametrize("name", ["relu6", "max pooling", "bilinear"])
def test_an_onnx_network_that_would_lose_them_is_refused(name):
    pytest.importorskip("onnx")
    message = refusal(lambda x: LOSING[name](x.sqrt()), torch.rand(1, 2, 4, 4), use_onnx=True)
    assert "may lose NaN or infinities from sqrt" in message and "Convert without use_onnx" in message
    x = on_device(floats(1, 2, 4, 4))
    cleaned = as_module(lambda x: F.relu6(x.clamp(min=0).sqrt()))
    assert_same(runner(convert(cleaned, x, use_onnx=True))(x), cleaned(x), 1e-5)


def test_an_onnx_network_that_carries_them_converts():
    pytest.importorskip("onnx")
    x = on_device(floats(2, 3))
    assert_same(runner(convert(lambda x: x.sqrt() * 2, x.abs(), use_onnx=True))(x), x.sqrt() * 2, 1e-5)
    with pytest.warns(UserWarning, match="hides a whole row"):
        convert(lambda x, mask: (x @ x.t() + mask).softmax(-1) @ x, x, torch.zeros(2, 2), use_onnx=True)


@pytest.mark.parametrize("fp16_mode", [False, True])
def test_those_that_only_a_later_input_makes_fail_at_the_product(fp16_mode):
    def forward(x, conv):
        logarithm = x.log()
        return conv(logarithm).relu()

    model, x = as_module(Net(forward, conv=nn.Conv2d(2, 3, 1))), on_device(floats(1, 2, 4, 5))
    converted, tolerance = convert(model, x.abs(), fp16_mode=fp16_mode), 1e-2 if fp16_mode else 1e-5
    assert layer_types(converted).count("CONVOLUTION") == 1
    assert_same(runner(converted)(x.abs() * 3), model(x.abs() * 3), tolerance)
    for later in (x, x.relu()):
        with pytest.raises(ValueError, match="Convert the model on such a sample") as caught:
            runner(converted)(later)
        assert_points_at(str(caught.value), "conv(logarithm)")
    assert_same(runner(convert(model, x.relu(), fp16_mode=fp16_mode))(x), exact_products(model, x), tolerance)


def test_a_constant_sample_that_makes_them_is_told_its_cost():
    model = Net(lambda x, conv: conv((x - x.mean()) / x.std()), conv=nn.Conv2d(2, 1, 1))
    with pytest.warns(UserWarning, match="several times slower"):
        convert(model, torch.ones(1, 2, 4, 5))


def test_the_mean_of_no_rows_stays_nan():
    def forward(x):
        return x[x > 0].mean().relu()

    x = on_device(floats(6))
    assert_same(runner(convert(forward, x))(-x.abs()), forward(-x.abs()), 0)


@pytest.mark.parametrize("is_by_hand", [False, True])
def test_an_attention_mask_may_hold_minus_infinity_whatever_the_sample(is_by_hand):
    def forward(x, mask, linear):
        by_hand = (x @ x.mT + mask[None]).softmax(-1) @ x
        return linear(by_hand if is_by_hand else F.scaled_dot_product_attention(x, x, x, mask))

    model, x, mask = (
        as_module(Net(forward, linear=nn.Linear(8, 2))),
        *on_device([floats(1, 2, 4, 8), torch.zeros(4, 4)]),
    )
    converted = convert(model, x, mask)
    mask[:, 1], mask[:, 2] = -inf, torch.finfo(mask.dtype).min
    assert_same(runner(converted)(x, mask), model(x, mask), 1e-4)
    with pytest.raises(ValueError, match="holds nan"):
        runner(converted)(x, mask * nan)


def test_a_row_with_nothing_to_attend_to_is_not_lost_in_the_next_product():
    def forward(x, is_seen, linear):
        return linear(F.scaled_dot_product_attention(x, x, x, is_seen)).relu()

    model = as_module(Net(forward, linear=nn.Linear(8, 2)))
    x, is_seen = on_device([floats(1, 2, 4, 8), torch.ones(4, 4, dtype=torch.bool)])
    converted, hiding = convert(model, x, is_seen), is_seen.tril(-1)
    if model(x, hiding).isnan().any():  # before torch 2.5
        with pytest.raises(ValueError, match="mask hides everything"):
            runner(converted)(x, hiding)
        converted = convert(model, x, hiding)
    assert_same(runner(converted)(x, hiding), model(x, hiding), 1e-4)


def test_a_grid_point_that_is_not_finite_is_sampled_as_by_cudnn():
    def forward(x, grid):
        return F.grid_sample(x, grid, align_corners=True)

    x, grid = on_device([floats(1, 2, 4, 5), floats(1, 3, 3, 2)])
    converted = convert(forward, x, grid)
    grid[0, 0, 0, 0], grid[0, 1, 1, 1], grid[0, 2, 2, 0] = nan, inf, -inf
    assert forward(x, grid).isnan().sum() == 6
    assert_same(runner(converted)(x, grid), forward(x, grid), 1e-5)


def test_antialiasing_by_layers_takes_them_only_at_fixed_shapes():
    def forward(x):
        return F.interpolate(x.sqrt(), (3, 3), mode="bilinear", antialias=True)

    x = on_device(floats(1, 2, 8, 8))
    converted = convert(forward, x.abs(), max_shapes=[(1, 2, 8, 12)])
    assert_same(runner(converted)(x.abs()), forward(x.abs()), 1e-5)
    with pytest.raises(ValueError, match="needs fixed shapes, or the plugins"):
        runner(converted)(x)


def test_a_dtype_that_no_engine_has_is_still_refused_at_its_line():
    assert_points_at(refusal(lambda x: x.to(torch.float8_e5m2).float().relu(), floats(8)), "torch.float8_e5m2")


def test_the_limits_survive_a_checkpoint(tmp_path):
    converted = convert(F.relu, floats(4))
    converted.save(tmp_path / "model.pth")
    loaded = torch2trt.TRTModule.load(tmp_path / "model.pth")
    loaded.check_inputs(on_device(floats(4)))
    with pytest.raises(ValueError, match="input_0 holds nan"):
        loaded.check_inputs(on_device(floats(4) * nan))
