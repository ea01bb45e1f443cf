"""An engine takes inputs of its sample's magnitude, whatever half precision can hold, and refuses what it cannot."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from support import (
    Net,
    as_module,
    assert_points_at,
    computes_in_half,
    convert,
    floats,
    needs_half,
    on_device,
    refusal,
    runner,
)
from support.checking import checked_conversions
from support.ranges import assert_near_eager, convolution_types, stack
from torch2trt import _trt, trt
from torch2trt._driver import precautions
from torch2trt._numerics import full_float32
from torch2trt._safety import extents, ops, search, trials, underflow
from torch2trt.trt_module import engine_of

SHAPE = 1, 3, 16, 16


def test_only_the_layers_that_overflow_on_the_sample_leave_half_precision():
    model, x = stack(1, 3e4, 1e-4, 1), on_device(floats(*SHAPE) * 3)
    assert model[:3](x).max() > 65504
    converted = convert(model, x, fp16_mode=True, widen_sums=False)
    assert convolution_types(converted) == [trt.float16, trt.float32, trt.float32, trt.float16]
    assert_near_eager(converted, model, x)
    assert_near_eager(converted, model, on_device(floats(*SHAPE) * 5))


def test_a_large_index_keeps_no_layer_from_half_precision():
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.MaxPool2d(2))
    converted = convert(model, floats(1, 1, 300, 300), fp16_mode=True, widen_sums=False)
    (pool,) = (layer for layer in _trt.layers_of(converted.network) if _trt.layer_type(layer) == "POOLING")
    assert pool.get_input(0).dtype == trt.float16


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.int64])
def test_raw_16_bit_values_fail_until_the_sample_has_them(dtype):
    model = as_module(Net(lambda x, body: body(x.float()), body=stack(2, 2)))
    raw = on_device(torch.randint(65536, SHAPE).to(dtype))
    converted = convert(model, torch.ones_like(raw), fp16_mode=True, input_names=["thermal"])
    with pytest.raises(OverflowError, match=r"thermal holds a value of magnitude 6.*convert the model on a sample"):
        runner(converted)(raw)
    assert_near_eager(converted, model, raw // 256)
    assert_near_eager(convert(model, raw, fp16_mode=True), model, raw)


@pytest.mark.parametrize("fill", [torch.ones, torch.zeros])
def test_a_constant_sample_still_admits_photographs(fill):
    model = stack(1, 1, 1)
    converted = convert(model, fill(SHAPE), fp16_mode=True, widen_sums=False)
    assert set(convolution_types(converted)) == {trt.float16}
    for x in (torch.rand(SHAPE), torch.randn(SHAPE), torch.rand(SHAPE) * 255):
        assert_near_eager(converted, model, on_device(x))


MODELS = {
    "convolutions": lambda: stack(3, 3, 3),
    "squares": lambda: Net(lambda x, a, b: b(a(x) * a(x)), a=stack(1), b=stack(1)),
    "a norm between": lambda: nn.Sequential(stack(4), nn.GroupNorm(1, 3), stack(4)),
    # All keys have one value, since near-ties among scores of thousands fall either way in eager half too.
    "attention": lambda: Net(
        lambda x, a: F.scaled_dot_product_attention(a(x), a(x), x[:, :, :1].tanh().expand_as(x)), a=stack(1)
    ),
    "pooling": lambda: Net(
        lambda x, a: F.avg_pool2d(a(x), 8) + F.adaptive_avg_pool2d(a(x), 1), a=stack(1).append(nn.ReLU())
    ),
    "a mean of sums": lambda: Net(lambda x, a: a(x.cumsum(-1)).mean((2, 3)), a=stack(1)),
}


@pytest.mark.parametrize("name", MODELS)
def test_at_every_scale_the_result_is_eagers_or_the_call_fails(name):
    model = as_module(MODELS[name]())
    converted = convert(model, torch.ones(SHAPE), fp16_mode=True)
    limit = engine_of(converted).signature.limits["input_0"].magnitude
    assert computes_in_half(converted.network) and limit >= 6
    stripes = torch.ones(SHAPE).cumsum(3) % 2 * 2 - 1
    for unit in on_device([torch.rand(SHAPE), -torch.rand(SHAPE), floats(*SHAPE) / 2, stripes, stripes * stripes.mT]):
        for scale in (1, limit * 0.99):
            assert_near_eager(converted, model, unit * scale)
        with pytest.raises(OverflowError):
            runner(converted)(unit * limit * 1.2)


def filled_in_place(x):
    y = x.clone()
    y[y == -1] = 1e5
    return y


RARE_VALUES = {
    "where": (lambda x: torch.where(x == 255, 1e5, x), 255),
    "masked_fill": (lambda x: x.masked_fill(x == -1, 1e5), -1),
    "a write": (filled_in_place, -1),
    "masked_scatter": (lambda x: x.masked_scatter(x == -1, torch.full_like(x, 1e5)), -1),
    "a scattered number": (lambda x: torch.cat([x, x], 1).scatter(1, (x != -1).long() * 3, 1e5)[:, :3], -1),
    "a choice by index": (lambda x: torch.cat([x, x * 1e5], 1).gather(1, (x == -1).long() * 3), -1),
    "a product with the mask": (lambda x: x + (x == 3) * 1e5, 3),
    "a band": (lambda x: torch.where((x < 3) | (x > 3.1), x, 1e5), 3.05),
    "a gain": (lambda x: torch.where(x != 4, x, x * 3e4), 4),
}


@pytest.mark.parametrize("name", RARE_VALUES)
def test_a_large_value_that_one_rare_input_brings_is_never_lost(name):
    front, code = RARE_VALUES[name]
    model = as_module(Net(lambda x, body: body(front(x)), body=stack(0.01, 1)))
    rare = on_device(torch.rand(SHAPE))
    rare[0, 0, 0, 0] = code
    for sample in (torch.ones(SHAPE), rare):
        assert_near_eager(convert(model, sample, fp16_mode=True), model, rare)


def test_a_pole_of_tan_raises_until_the_sample_is_near_one():
    model = as_module(Net(lambda x, body: body(x.tan()), body=stack(0.01, 1)))
    steep = on_device(torch.full(SHAPE, 1.57079))
    with pytest.raises(ValueError, match="Convert the model on such a sample"):
        runner(convert(model, torch.ones(SHAPE), fp16_mode=True))(steep)
    assert_near_eager(convert(model, steep, fp16_mode=True), model, steep)


def test_a_narrow_peak_that_only_the_sample_meets_fits():
    model = as_module(Net(lambda x, body: body(1e5 * torch.exp(-100 * (x - 3) ** 2)), body=stack(0.01, 1)))
    x = on_device(torch.rand(SHAPE))
    x[0, 0, 0, 0] = 3
    assert_near_eager(convert(model, x, fp16_mode=True), model, x)


def test_a_side_that_the_trials_meet_is_not_forced_on_other_values():
    model = as_module(Net(lambda x, body: body(torch.where(x < -20, x.exp(), x)), body=stack(1, 1)))
    converted = convert(model, torch.ones(SHAPE), fp16_mode=True, widen_sums=False)
    assert set(convolution_types(converted)) == {trt.float16}
    assert_near_eager(converted, model, on_device(torch.rand(SHAPE) * 50))


def test_each_input_has_a_limit_of_its_own():
    def forward(image, time, tokens, body, words):
        return body(image + time.sin() + words(tokens).mean())

    model = as_module(Net(forward, body=stack(9, 9), words=nn.Embedding(5000, 2)))
    image, time, tokens = on_device([floats(*SHAPE), torch.ones(1), torch.ones(3, dtype=torch.int64)])
    converted = convert(model, image, time, tokens, fp16_mode=True)
    assert engine_of(converted).signature.limits["input_0"].magnitude < 1000
    assert_near_eager(converted, model, image, time * 1e5, tokens * 4999)
    assert "input_2" not in engine_of(converted).signature.limits


def test_bytes_need_no_check():
    model = as_module(Net(lambda x, body: body(x.float()), body=stack(1, 300, 0.01)))
    converted = convert(model, torch.ones(SHAPE, dtype=torch.uint8), fp16_mode=True)
    assert not engine_of(converted).signature.limits
    assert_near_eager(converted, model, on_device(torch.randint(256, SHAPE, dtype=torch.uint8)))


def test_a_small_input_that_a_division_makes_large_fails_at_the_product():
    def forward(disparity, body):
        return body(1 / disparity)

    model, x = as_module(Net(forward, body=stack(2, 2))), on_device(torch.rand(SHAPE) + 0.5)
    converted = convert(model, x, fp16_mode=True)
    assert_near_eager(converted, model, x / 100)
    with pytest.raises(ValueError, match="a value beyond") as caught:
        runner(converted)(x / 1e5)
    assert_points_at(str(caught.value), "body(1 / disparity)")
    assert_near_eager(convert(model, x / 1e5, fp16_mode=True), model, x / 1e5)


def test_a_quotient_of_half_values_is_not_held_to_half():
    model = as_module(Net(lambda x, a: a(x) / a(x / 2**20).detach(), a=nn.Conv2d(3, 1, 1, bias=False)))
    nn.init.ones_(model.a.weight)
    assert_near_eager(
        convert(model, torch.ones(SHAPE), fp16_mode=True, verify=False), model, on_device(torch.full(SHAPE, 512.0))
    )


def test_a_sum_along_a_dynamic_axis_has_room_at_the_greatest_length():
    def forward(x):
        return x @ x.mT / x.shape[1]

    converted = convert(forward, floats(2, 8), fp16_mode=True, max_shapes=[(2, 8192)])
    assert_near_eager(converted, forward, on_device(floats(2, 8192) * 3))


@pytest.mark.parametrize("tail", [lambda y: y.sigmoid().logit(1e-4), lambda y: y.sigmoid().log()])
@pytest.mark.parametrize("fp16_mode", [False, True])
def test_what_leads_to_a_pole_is_not_rounded_onto_it(tail, fp16_mode):
    model = as_module(Net(lambda x, body: tail(body(x)), body=stack(1)))
    assert_near_eager(convert(model, torch.ones(SHAPE), fp16_mode=fp16_mode), model, on_device(floats(*SHAPE) * 8))


def test_the_logarithm_of_a_quiet_spectrum_keeps_its_digits():
    def forward(power, filters):
        return (power @ filters + 1e-12).log()

    model, power = as_module(Net(forward, filters=torch.rand(16, 4))), on_device(torch.rand(8, 16))
    assert_near_eager(convert(model, power, fp16_mode=True), model, power * 1e-9)


def amplifier():
    linear = nn.Linear(3, 3)
    nn.init.constant_(linear.weight, 100)
    return linear


def words():
    table = nn.Embedding(500, 3)
    table.weight.data[-1] = 1000
    return table


BEYOND_THE_SAMPLE = {
    "rows that a mask keeps": (lambda x, on, ids, a, _: a(x[x[:, 0] > 2]), 1000),
    "a mask among the inputs": (lambda x, on, ids, a, _: a(x * on), 1000),
    "a filter": (lambda x, on, ids, a, _: a(torch.where(x.abs() < 3000, x, 0)), 1000),
    "a row of a table": (lambda x, on, ids, a, table: a(table(ids)), 1),
    "a wide integer": (lambda x, on, ids, a, _: a(ids[:, None].expand(4, 3) / 10**5), 10**5),
    "one over eps": (lambda x, on, ids, a, _: a(1 / (x.abs() + 1e-4)), 0),
}


@pytest.mark.parametrize("name", BEYOND_THE_SAMPLE)
def test_what_the_sample_does_not_reach_does_not_overflow_in_silence(name):
    forward, scale = BEYOND_THE_SAMPLE[name]
    model = as_module(Net(lambda *inputs, a, table: forward(*inputs, a, table), a=amplifier(), table=words()))
    x, on, ids = on_device([torch.ones(4, 3), torch.zeros(4, 3, dtype=torch.bool), torch.ones(4, dtype=torch.int32)])
    converted, later = convert(model, x, on, ids, fp16_mode=True), (x * scale, ~on, ids * 499 * scale)
    assert model(*later).max() > 65504
    with contextlib.suppress(OverflowError, ValueError):
        assert_near_eager(converted, model, *later)


def test_float32_has_a_limit_too():
    model = stack(1, 1)
    converted = convert(model, torch.ones(SHAPE))
    assert_near_eager(converted, model, on_device(floats(*SHAPE) * 1e15))
    with pytest.raises(OverflowError):
        runner(converted)(on_device(floats(*SHAPE) * 1e38))


@needs_half
def test_a_model_in_half_that_overflows_in_eager_does_not_hide_it():
    model, x = stack(100, 100, 1).half(), on_device(floats(*SHAPE).half())
    converted = convert(model, x / 64)
    assert_near_eager(converted, model, x / 64)
    assert not model(x * 4).isfinite().all()
    with pytest.raises(ValueError, match="NaN or an infinity"):
        runner(converted)(x * 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_int8_refuses_inputs_on_another_scale_than_its_calibration(dtype):
    model = as_module(Net(lambda x, body: body(x.float()), body=stack(1, 1)))
    x = on_device(torch.randint(100, SHAPE).to(dtype))
    converted = convert(model, x, int8_mode=True)
    assert runner(converted)(x + 9).isfinite().all()
    with pytest.raises(OverflowError):
        runner(converted)(x * 255)


def test_int8_takes_all_of_its_calibration_data_and_little_more_also_from_a_file(tmp_path):
    model, faint = stack(1, 1), on_device(torch.rand(SHAPE) / 100)
    options = {"int8_mode": True, "int8_calib_cache": tmp_path / "calibration.json"}
    for data in ([faint] * 9 + [faint * 3], None):
        with checked_conversions():
            converted = convert(model, floats(*SHAPE), int8_calib_dataset=data, **options)
        assert engine_of(converted).signature.precision == "int8"
        assert runner(converted)(faint * 3).isfinite().all()
        with pytest.raises(OverflowError, match="calibrate it on those"):
            runner(converted)(faint * 7)


def test_int8_leaves_alone_an_input_that_reaches_no_product():
    model = as_module(Net(lambda x, width, body: body(x) * width, body=stack(1, 1)))
    x, width = on_device([torch.rand(SHAPE), torch.ones(1)])
    assert runner(convert(model, x, width, int8_mode=True))(x, width * 1920).isfinite().all()


def test_int8_that_was_calibrated_on_dark_bytes_refuses_bright_ones():
    model = as_module(Net(lambda x, body: body(x.float()), body=stack(1, 1)))
    dark, bright = on_device([torch.randint(most, SHAPE, dtype=torch.uint8) for most in (10, 256)])
    converted = convert(model, dark, int8_mode=True)
    assert runner(converted)(dark + 1).isfinite().all()
    with pytest.raises(OverflowError, match="calibrate it on those"):
        runner(converted)(bright)
    assert not engine_of(convert(model, bright, int8_mode=True)).signature.limits


@pytest.mark.parametrize(("gains", "fault"), [((1, 3e4, 1e-4), "may overflow"), ((1e-4, 1e-4, 1e4), "too small")])
def test_an_onnx_network_that_half_precision_cannot_hold_is_refused(gains, fault):
    pytest.importorskip("onnx")
    model, x = without_biases(stack(*gains)), on_device(floats(*SHAPE) * 3)
    assert fault in refusal(model, x, use_onnx=True, fp16_mode=True)
    assert_near_eager(convert(model, x, use_onnx=True), model, x)


def test_an_onnx_refusal_names_the_first_layer_that_underflows():
    pytest.importorskip("onnx")
    model, x = without_biases(stack(1, 1e-5, *[1] * 8, 1e5)), on_device(floats(*SHAPE))
    assert "submodule 4," in refusal(model, x, use_onnx=True, fp16_mode=True)  # 2 is in float32 for its weights


def test_a_trial_that_runs_out_of_memory_is_not_taken_for_a_harmless_one(monkeypatch):
    def exhausted(*_):
        torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr(ops, "largest_score", exhausted)
    model = Net(lambda x: F.scaled_dot_product_attention(x, x, x))
    assert "not enough memory" in refusal(model, floats(1, 2, 8, 8), fp16_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_peaks_that_are_read_late_are_those_of_a_trial_that_waits_for_each(monkeypatch, dtype):
    def both(self, *arguments, waits):
        outcome = trial(self, *arguments, waits=waits)
        if not arguments[-2]:  # a tape would record twice
            with monkeypatch.context() as patch:
                patch.setattr(self, "_rearranging", ())
                assert outcome == trial(self, *arguments, waits=True)
        tried.add(waits)
        return outcome

    trial, tried = trials.Trials._trial, set()
    monkeypatch.setattr(trials.Trials, "_trial", both)
    monkeypatch.setattr(trials, "_MOST_UNREAD", 2)
    model = Net(lambda x: ((x * 3).mT.reshape(-1, 4) * -1e3).relu().t().float() @ x.float().view(-1, 4))
    convert(model, floats(2, 8).to(dtype))
    assert tried == {False, True}


@pytest.mark.parametrize("odd", [float("nan"), float("inf"), -float("inf")])
def test_a_peak_that_is_read_late_shows_what_is_not_finite(odd):
    unread = extents.Unread()
    unread.add("odd", on_device(torch.tensor([1, odd, -2])))
    unread.add("plain", on_device(torch.tensor([1, -2]).half()))
    assert dict(unread.read()) == {"odd": pytest.approx(abs(odd), nan_ok=True), "plain": 2}
    assert not unread


def without_biases(model):
    for layer in model[::2]:
        layer.bias = None
    return model


def test_only_the_layers_that_underflow_on_the_sample_leave_half_precision():
    model, x = without_biases(stack(1, 1e-4, 1e-4, 1e4, 1e4, 1)), on_device(floats(*SHAPE))
    converted = convert(model, x, fp16_mode=True, widen_sums=False)
    assert convolution_types(converted) == [trt.float16, *[trt.float32] * 4, trt.float16]
    assert_near_eager(converted, model, x)


class InTF32(TorchDispatchMode):
    """As cuDNN convolves by default."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.convolution.default and args[0].dtype == torch.float32:
            args = ((args[0].view(torch.int32) & -(2**13)).view(torch.float32), *args[1:])
        return op(*args, **(kwargs or {}))


def test_tf32_in_eager_is_not_taken_for_underflow(monkeypatch):
    def search_in_tf32(*args):
        with InTF32():
            found.append(underflow.underflowing(*args))
        return found[-1]

    found = []
    monkeypatch.setattr(search, "underflowing", search_in_tf32)
    monkeypatch.setattr(full_float32, "_rounds_products", lambda: True)
    model = Net(lambda x, body: (body(x) * 200).sin(), body=stack(1, 1, 1))
    convert(as_module(model), floats(1, 3, 128, 128), fp16_mode=True, widen_sums=False, verify=False)
    assert found == [[]]


INVARIANT_TO_SCALE = {
    "made small by the model": lambda x, body: F.normalize(body(x * 1e-8)),
    "unit vectors": lambda x, body: F.normalize(body(x)),
    "by its peak": lambda x, body: body(x) / body(x).abs().amax(),
    "labels": lambda x, body: body(x).argmax(1),
}


@pytest.mark.parametrize("name", INVARIANT_TO_SCALE)
def test_a_model_that_makes_tiny_values_large_again_keeps_them(name):
    model = as_module(Net(INVARIANT_TO_SCALE[name], body=without_biases(stack(1, 1))))
    converted = convert(model, floats(*SHAPE), fp16_mode=True)
    for scale in (1, 1e-4, 1e-7, 1e-10):
        assert_near_eager(converted, model, on_device(floats(*SHAPE) * scale))


def test_a_gain_that_is_an_input_may_make_tiny_values_large_again():
    def with_a_gain(body):
        model = as_module(Net(lambda x, gain, body: body(x) * gain, body=body))
        return model, convert(model, floats(*SHAPE), torch.ones(1), fp16_mode=True, widen_sums=False)

    model, converted = with_a_gain(without_biases(stack(1, 1)))
    assert_near_eager(converted, model, *on_device([floats(*SHAPE) * 1e-8, torch.tensor([1e8])]))
    assert set(convolution_types(with_a_gain(stack(1, 1))[1])) == {trt.float16}


def with_biases_up_to(largest, body):
    for layer in body[::2]:
        nn.init.uniform_(layer.bias, -largest, largest)
    return body


@pytest.mark.parametrize("largest", [0, 2e-8, 1e-6])
def test_tiny_biases_drown_nothing(largest):
    model = as_module(Net(INVARIANT_TO_SCALE["unit vectors"], body=with_biases_up_to(largest, stack(1, 1))))
    converted = convert(model, floats(*SHAPE), fp16_mode=True)
    assert_near_eager(converted, model, on_device(floats(*SHAPE) * 1e-8))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Net(lambda x, body: F.normalize(body(x)).argmax(1), body=stack(1, 1)),
        lambda: without_biases(stack(1, 1)),
        lambda: Net(lambda x, a, faint: a(x) + faint(x), a=stack(1), faint=without_biases(stack(1e-3, 1e-3))),
        lambda: with_biases_up_to(1e-7, stack(1, 1)),
    ],
    ids=["drowned in biases", "left small", "beside larger ones", "biases"],
)
def test_tiny_values_that_do_no_harm_stay_in_half_precision(make):
    assert set(convolution_types(convert(make(), floats(*SHAPE), fp16_mode=True, widen_sums=False))) == {trt.float16}


@pytest.mark.gpu
def test_a_calibration_that_was_saved_without_safeguards_serves_an_engine_with_them(tmp_path, monkeypatch):
    if not _trt.has_calibrator():
        pytest.skip("needs TensorRT's calibrator")
    model, x = as_module(Net(lambda x, body: body(x.sqrt()), body=stack(1))), on_device(torch.rand(SHAPE))
    options = {"int8_mode": True, "int8_calib_cache": tmp_path / "calibration.json"}
    with monkeypatch.context() as released:
        released.setattr(precautions, "with_safeguards", lambda request: request)
        want = convert(model, x, int8_route="calibrator", **options)(x)
    saved = options["int8_calib_cache"].read_bytes()
    converted = convert(model, x, **options)
    torch.testing.assert_close(converted(x), want, atol=0.05, rtol=0)
    with pytest.raises(ValueError, match="NaN"):
        converted(-x)
    assert options["int8_calib_cache"].read_bytes() == saved


def test_in_float32_an_input_that_follows_the_weights_signs_stays_finite_within_the_limit():
    model = as_module(nn.Sequential(nn.Linear(4096, 4, bias=False), nn.Linear(4, 4), nn.ReLU()))
    model[0].weight.data /= 16
    converted = convert(model, floats(1, 4096))
    limit = engine_of(converted).signature.limits["input_0"].magnitude
    worst = model[0].weight[:1].detach().sign()
    assert model[0](worst * limit).isfinite().all() and limit > 1e12
    with pytest.raises(OverflowError):
        runner(converted)(worst * 3e38)
