"""Half precision also holds the inputs that follow the weights, at no cost where a scale can cure them."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch2trt
from support import Net, as_module, convert, floats, needs_half, on_device, runner
from support.ranges import assert_near_eager, convolution_types, stack
from torch2trt import trt
from torch2trt._base.errors import Location
from torch2trt._driver import precautions
from torch2trt._ir.graph import Node, Value
from torch2trt._safety import tape
from torch2trt.trt_module import engine_of

WIDTH = 2048
HALF = {"fp16_mode": True, "widen_sums": False}


def signs(like):
    """By another seed than the trials', whose random signs would be just these."""
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(1)).sign()


def wide(gain=6.0, bias=True):
    """On inputs of 6, random signs give about 600 times the gain, and its own signs 12,288 times."""
    layer = nn.Linear(WIDTH, 4, bias=bias)
    layer.weight.data = signs(layer.weight) * gain
    return layer


def narrow():
    layer = nn.Linear(4, 4)
    nn.init.uniform_(layer.weight, 0.001, 0.01)
    return layer


def worst(layer):
    return layer.weight.detach().float().sign()


def limit_of(converted):
    return engine_of(converted).signature.limits["input_0"].magnitude


@pytest.fixture
def safeguards(monkeypatch):
    """Those of each conversion so far."""
    found, search = [], precautions.safeguards_for
    monkeypatch.setattr(precautions, "safeguards_for", lambda *args: found.append(search(*args)) or found[-1])
    return found


def test_the_limit_holds_for_the_weights_own_signs(safeguards):
    model = as_module(nn.Sequential(wide(1), nn.ReLU(), narrow()))
    converted = convert(model, floats(4, WIDTH), **HALF)
    assert 65504 / 4 < limit_of(converted) * WIDTH <= 65504 / 2
    assert not safeguards[0].changes_layers and not safeguards[0].scales
    assert_near_eager(converted, model, worst(model[0]) * limit_of(converted) * 0.99)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(32, 8, 8, padding=4), nn.BatchNorm2d(8)
        self.first.weight.data = signs(self.first.weight) * 6
        self.inner, self.last = nn.Conv2d(8, 8, 1), nn.Conv2d(16, 8, 1)

    def forward(self, x):
        y = self.norm(self.first(x)).relu()
        y = F.max_pool2d((y + self.inner(y)).relu(), 3, 1, 1)
        return self.last(torch.cat([y, F.avg_pool2d(y, 3, 1, 1)], 1)), y


def test_values_between_products_are_scaled_and_stay_in_half(safeguards):
    model = as_module(Residual())
    converted = convert(model, torch.ones(1, 32, 8, 8), **HALF)
    assert set(convolution_types(converted)) == {trt.float16} and not safeguards[0].beyond_half
    hostile = model.first.weight.detach()[:1].sign() * 6
    assert model(hostile)[1].max() > 65504
    for x in (hostile, hostile / 6000, on_device(floats(1, 32, 8, 8))):
        for got, want in zip(runner(converted)(x), model(x)):
            assert (got - want).abs().max() <= 0.01 * want.abs().max()


def test_a_first_layer_is_not_scaled_out_of_half_for_a_later_ones_sake(safeguards):
    model = nn.Sequential(nn.Conv2d(32, 32, 1, bias=False), nn.Conv2d(32, 8, 8), nn.ReLU(), nn.Conv2d(8, 8, 1))
    model[0].weight.data = torch.eye(32)[..., None, None] / 2**9
    model[1].weight.data = signs(model[1].weight) * 6 * 2**9
    model[3].weight.data /= 100
    model = as_module(model)
    converted = convert(model, floats(1, 32, 8, 8), **HALF)
    assert set(convolution_types(converted)) == {trt.float16} and safeguards[0].scales
    assert_near_eager(converted, model, worst(model[1])[:1] * 6)


def test_diagnose_sees_scaled_values_whole():
    assert torch2trt.diagnose(as_module(Residual()), [on_device(floats(1, 32, 8, 8))], **HALF)


BETWEEN = {
    "a scale and a shift": (lambda y: (0.5 * y / 2 + torch.full([4], 5000.0, device=y.device)).relu(), True),
    "padding and a slice": (lambda y: F.pad(F.leaky_relu(y), [1, 0])[:, :4], True),
    "a number that is added": (lambda y: y.relu() + 5000, False),
    "padding with a number": (lambda y: F.pad(y, [1, 0], value=5000.0)[:, :4], False),
    "a SiLU": (F.silu, True),
    "a hardswish": (F.hardswish, True),
    "a GELU": (F.gelu, True),
    "a GELU by tanh": (nn.GELU("tanh"), True),
    "a sigmoid": (torch.sigmoid, True),
    "a SiLU that is written out": (lambda y: y.sigmoid() * y, True),
    "squeeze and excitation": (lambda y: y * F.hardsigmoid(y.mean(1) / 1000)[:, None], True),
    "a gate beside its operand": (lambda y: y + y.sigmoid(), False),
    "another curve": (F.elu, False),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_only_what_cannot_be_scaled_leaves_half_precision(name, safeguards):
    between, is_scalable = BETWEEN[name]
    model = as_module(Net(lambda x, a, b: b(between(a(x))), a=wide(), b=narrow()))
    converted = convert(model, floats(4, WIDTH), **HALF)
    assert bool(safeguards[0].beyond_half) != is_scalable
    assert_near_eager(converted, model, worst(model.a) * 6)
    assert_near_eager(converted, model, on_device(floats(4, WIDTH)))
    assert_near_eager(converted, model, on_device(floats(4, WIDTH)) / 200)  # where the curves bend


def test_a_curve_is_not_scaled_only_to_keep_room_for_bytes(safeguards):
    model = as_module(Net(lambda x, a, b: b(F.silu(a(x))), a=wide(0.15), b=narrow()))
    assert 6 < limit_of(convert(model, torch.ones(1, 4, WIDTH), **HALF)) < 255
    assert not safeguards[0].scales and not safeguards[0].beyond_half


def test_a_refittable_engine_scales_no_curve(safeguards):
    model = as_module(nn.Sequential(wide(), nn.SiLU(), narrow()))
    converted = convert(model, floats(4, WIDTH), refittable=True, **HALF)
    assert safeguards[0].beyond_half and not safeguards[0].scales
    assert_near_eager(converted, model, worst(model[0]) * 6)


def test_a_constant_of_a_dynamic_shape_cannot_be_scaled():
    model = Net(
        lambda x, a, b, c: b(a(x) + c.expand(x.shape[0], 4)), a=wide(), b=narrow(), c=nn.Parameter(floats(1, 4))
    )
    converted = convert(as_module(model), floats(4, WIDTH), max_shapes=[(8, WIDTH)], **HALF)
    assert_near_eager(converted, model, worst(model.a) * 6)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float16, marks=needs_half)])
def test_a_scale_that_would_lose_small_values_is_not_taken(dtype, safeguards):
    model = as_module(nn.Sequential(wide(bias=False), nn.ReLU(), nn.Linear(4, 1, bias=False)))
    model[0].weight.data[1:] *= 2e-5
    model[2].weight.data[:] = torch.tensor([0.0, 1, 1, 1])
    x = on_device(floats(4, WIDTH).to(dtype))
    converted = convert(model.to(dtype), x, **HALF)
    assert safeguards[0].beyond_half and not safeguards[0].scales
    assert_near_eager(converted, model, x)


@needs_half
def test_a_model_in_half_is_not_scaled_where_it_makes_faint_inputs_large_again():
    model = Net(lambda x, a, b: F.normalize(b(a(x).relu()).float()), a=wide(bias=False), b=nn.Linear(4, 4, bias=False))
    model, x = as_module(model).half(), on_device(floats(4, WIDTH))
    model.b.weight.data *= 0.1
    assert_near_eager(convert(model, x.half()), model, (x * 1e-7).half())


def test_an_image_keeps_its_room_for_bytes():
    model = as_module(Net(lambda x, a, b: b(a(x).relu()), a=wide(0.15), b=narrow()))
    converted = convert(model, torch.ones(1, 4, WIDTH), **HALF)
    assert_near_eager(converted, model, worst(model.a)[None] * 255)


def test_bytes_that_follow_the_weights():
    model = as_module(Net(lambda x, a, b: b(F.silu(a(x / 20 - 6.4))), a=wide(), b=narrow()))
    converted = convert(model, torch.ones(4, WIDTH, dtype=torch.uint8), **HALF)
    assert_near_eager(converted, model, (worst(model.a).clamp(min=0) * 255).byte())


def test_scores_inside_attention():
    model = as_module(Net(lambda x, a: F.scaled_dot_product_attention(a(x), a(x), x[..., :4].tanh()), a=wide(0.02)))
    converted = convert(model, floats(1, 1, 4, WIDTH), **HALF)
    assert_near_eager(converted, model, worst(model.a)[None, None] * 6)


def test_a_small_sample_does_not_hide_what_a_wide_kernel_sees():
    model = as_module(nn.Sequential(nn.Conv1d(1, 1, 193, padding=96), nn.ReLU(), nn.Conv1d(1, 1, 1)))
    model[0].weight.data = signs(model[0].weight) * 64
    converted = convert(model, floats(1, 1, 4), max_shapes=[(1, 1, 200)], **HALF)
    assert_near_eager(converted, model, worst(model[0]) * 6)


@needs_half
@pytest.mark.parametrize("between", [nn.ReLU, nn.SiLU])
def test_a_model_in_half_is_scaled_too(between, safeguards):
    model = as_module(nn.Sequential(wide(), between(), narrow(), nn.ReLU())).half()
    x, hostile = on_device(floats(4, WIDTH).half()), worst(model[0]) * 6
    converted = convert(model, x)
    assert safeguards[0].scales and not safeguards[0].changes_layers
    assert_near_eager(converted, model, x)
    got, want = runner(converted)(hostile.half()), model.float()(hostile)
    assert (got - want).abs().max() <= 0.01 * want.abs().max()


@needs_half
@pytest.mark.parametrize("between", [nn.ELU, lambda: nn.LayerNorm(4)], ids=["a curve", "a norm"])
def test_a_model_in_half_that_cannot_be_scaled_is_checked(between):
    model = as_module(nn.Sequential(wide(), between(), narrow(), nn.ReLU())).half()
    x = on_device(floats(4, WIDTH).half())
    converted = convert(model, x)
    assert_near_eager(converted, model, x)
    assert not model(worst(model[0]).half() * 6).isfinite().all()
    with pytest.raises(ValueError, match="NaN or an infinity"):
        runner(converted)(worst(model[0]).half() * 6)


@needs_half
def test_a_half_layer_that_runs_in_float32_overflows_just_where_eager_does(safeguards):
    layer = nn.Linear(2, 2)
    layer.weight.data, layer.bias.data = torch.eye(2) * 4, torch.tensor([-65504.0, 65504.0])
    model = as_module(Net(lambda x, layer: layer(x).float() / 2, layer=layer)).half()
    x = on_device(torch.tensor([[-3.998, 3.998], [-4, 4], [1, -1]]).half())
    wanted = torch.tensor([[-32752, 32752], [-torch.inf, torch.inf], [-32752, 32752]])
    torch.testing.assert_close(runner(convert(model, x))(x).cpu(), wanted, rtol=5e-4, atol=0)
    assert safeguards[0].beyond_half


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
def test_the_ascent_passes_what_it_can_and_leaves_no_trace(mode):
    def forward(x, places, a, b):
        y = F.interpolate(x[None], scale_factor=1.0)[0] + x.floor() * 0 + (x > 0) * 0
        return b(F.silu(a(y[places])))

    with mode():
        model = as_module(Net(forward, a=wide(), b=narrow()))
        x, places = on_device([floats(4, WIDTH), torch.arange(4)])
        before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
        converted = convert(model, x, places, **HALF)
        assert_near_eager(converted, model, worst(model.a) * 6, places)
    assert torch.equal(generator, torch.get_rng_state())
    assert all(weight.grad is None and torch.equal(weight, before[name]) for name, weight in model.named_parameters())


def test_with_no_memory_for_the_calls_the_ascent_is_the_same(monkeypatch):
    model, x = as_module(Net(lambda x, a, b: b(a(x) + x), a=stack(9, 9), b=stack(1))), floats(1, 3, 8, 8)
    usual = limit_of(convert(model, x, **HALF))
    monkeypatch.setattr(tape, "_LEAST_BYTES", 0)
    monkeypatch.setattr(tape, "_SHARE_OF_THE_FREE", 0)
    assert limit_of(convert(model, x, **HALF)) == pytest.approx(usual, rel=0.01)


def test_int8_is_never_scaled(safeguards):
    convert(as_module(nn.Sequential(wide(), nn.ReLU(), narrow())), floats(4, WIDTH), int8_mode=True, fp16_mode=True)
    assert not safeguards[0].scales and not safeguards[0].beyond_half


def test_a_refit_scales_the_new_weights_by_their_own_needs():
    mild, strong = (as_module(nn.Sequential(wide(gain), nn.ReLU(), narrow())) for gain in (0.1, 6))
    x = on_device(floats(4, WIDTH))
    converted = convert(mild, x, refittable=True, **HALF)
    for model in (strong, mild):
        torch2trt.refit(model, converted, [x])
        assert_near_eager(converted, model, worst(model[0]) * 6)


def test_an_onnx_network_that_cannot_be_cured_warns():
    pytest.importorskip("onnx")
    model = as_module(nn.Sequential(wide(), nn.ReLU(), narrow()))
    with pytest.warns(UserWarning, match="optimised against the weights"):
        convert(model, floats(4, WIDTH), use_onnx=True, fp16_mode=True)


PLATEAUS = {
    "round": torch.round,
    "floor division": lambda x: x // 1,
    "detach": torch.Tensor.detach,
    "a saturated tanh": lambda x: 6 * (100 * x).tanh(),
}


@pytest.mark.parametrize("name", PLATEAUS)
def test_the_ascent_passes_an_op_that_has_no_slope(name):
    model = as_module(Net(lambda x, a, b: b(a(PLATEAUS[name](x))), a=wide(), b=narrow()))
    assert_near_eager(convert(model, floats(4, WIDTH), **HALF), model, worst(model.a) * 6)


def assigned(x):
    y = torch.full_like(x, -6.0)
    y[x > 0] = 6.0
    return y


SWITCHES = {
    "a choice": lambda x: torch.where(x > 0, 6.0, -6.0),
    "an assignment": assigned,
    "arithmetic": lambda x: ((x > 0) & (x != 2)).float() * 12 - 6,
    "a saturated sigmoid": lambda x: (100 * x).sigmoid() * 12 - 6,
    "a saturated gate": lambda x: (100 * x).sigmoid() * (12 + x.clamp(-1, 1) * 0) - 6,
    "a gate that the sample does not saturate": lambda x: (10 * x).sigmoid() * (12 + x.clamp(-1, 1) * 0) - 6,
    "a quotient": lambda x: 6 * x / (x.abs() + 1e-6),
    "labels": lambda x: torch.stack([-x, x]).argmax(0) * 12.0 - 6,
    "a softmax": lambda x: torch.stack([x * 50, x * -50]).softmax(0)[0] * 12 - 6,
    "a wave": lambda x: 6 * (x * 102.1).sin(),
    "a mask that is an input": lambda x: x * 12.0 - 6,
}


@pytest.mark.parametrize("name", SWITCHES)
def test_a_mask_may_line_up_with_the_weights(name):
    model = as_module(Net(lambda x, a, b: b(a(SWITCHES[name](x))), a=wide(), b=narrow()))
    x, hostile = (x > 0 if "input" in name else x for x in (floats(4, WIDTH), worst(model.a)))
    assert_near_eager(convert(model, x, **HALF), model, hostile)


def test_a_gate_needs_no_second_ascent(monkeypatch):
    given, make = [], tape.Tape.__init__
    monkeypatch.setattr(tape.Tape, "__init__", lambda *args: given.append(args[2]) or make(*args))
    model = Net(lambda x, a, b: b((y := a(x)) * y.sigmoid()) > 0, a=narrow(), b=narrow())
    convert(as_module(model), floats(64, 4), **HALF)
    assert given == [{}]


@pytest.mark.parametrize(
    ("op", "others"),
    [
        (torch.ops.aten.view.default, ([3, 2],)),
        (torch.ops.aten._unsafe_view.default, ([6],)),
        (torch.ops.aten.unsqueeze.default, (1,)),
        (torch.ops.aten.clone.default, ()),
        (torch.ops.aten.t.default, ()),
        (torch.ops.aten.transpose.int, (-1, 0)),
    ],
    ids=str,
)
def test_a_views_slope_is_autograds(op, others):
    with torch.enable_grad():
        x = torch.randn(2, 3, requires_grad=True)
        y = op(x, *others)
    operand, result, given = Value(x.shape, x.dtype, x.device), Value(y.shape, y.dtype, y.device), torch.randn_like(y)
    node = Node(op, (operand, *others), {}, [result], Location())
    ((_, slope),) = tape._of_operands(node, (x.detach(), *others), [given], 0.0)
    assert torch.equal(slope, torch.autograd.grad(y, x, given)[0])
