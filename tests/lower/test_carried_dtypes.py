"""The dtypes that float32 and int32 stand for."""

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
    checked_conversions,
    convert,
    floats,
    needs_half,
    on_device,
    refusal,
    runner,
)
from torch2trt import _trt
from torch2trt._build import tf32
from torch2trt._ir.signature import Signature
from torch2trt.trt_module import engine_of


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16], ids=str)
def test_small_integers_wrap_as_in_eager(dtype):
    def model(a, b, wide):
        return (
            *(a + b, a * b, -a, a.abs(), a // 3, a % 7, a ^ b, (a + b) > 0, a.sum(), a.sum(dtype=dtype), a.amax()),
            *(wide.to(dtype), a.to(torch.uint8), a / 4, torch.maximum(a, wide[0]), torch.cat([a, b])[1:], a.argmin()),
        )

    ends = torch.iinfo(dtype)
    a = torch.tensor([ends.min, ends.max, -1, 0, 100, -77], dtype=dtype)
    assert_matches_eager(model, a, a.roll(1), torch.tensor([200, -129, 70000, -32769, 5, 128], dtype=torch.int32))


def test_an_operand_is_wrapped_or_rounded_before_it_decides_anything():
    def model(a, edges, wide):
        return (
            *(a.clamp(max=wide), a.clamp_min(wide), a >> (wide - 42)),
            a.scatter_reduce(0, torch.zeros(4, dtype=torch.int64, device=a.device), a, "mean"),
            *(torch.searchsorted(edges, 1.0001), torch.searchsorted(edges, wide[None] - 43)),
        )

    a, edges = torch.tensor([127, -28, 100, 3], dtype=torch.int8), torch.tensor([1, 256, 1000]).bfloat16()
    assert_matches_eager(model, a, edges, torch.tensor(300))


@pytest.fixture(params=["native", "through float32"])
def has_bfloat16(request, monkeypatch):
    is_native = request.param == "native"
    if is_native and not (
        _trt.has_strong_typing() and tf32.is_available(_trt.resolve_target(None), torch.device(DEVICE))
    ):
        pytest.skip("this TensorRT or GPU has no bfloat16")
    if not is_native:
        monkeypatch.setattr(tf32, "is_available", lambda *_: False)
    return is_native


def test_casts_and_comparisons_round_to_bfloat16_exactly(has_bfloat16):
    def model(x, y):
        return x.bfloat16().float(), x.bfloat16(), y == 0.1, (y * 3).float(), y + 1 > 1

    ties = [1 + 2**-8, 1 + 3 * 2**-8, 2 - 2**-9, 2 - 2**-23, 257.0, -259.0]
    x = torch.cat([floats(64) * 10.0 ** torch.arange(-32, 32), torch.tensor([*ties, 0, 3e38])])
    assert_matches_eager(model, x, torch.tensor([0.1, 0.001, 1.3, -7.7]).bfloat16(), tolerance=0)


def test_bfloat16_is_rounded_before_a_jump(has_bfloat16):
    def model(x):
        y = x * 3
        return y.floor(), y.ceil(), y.round(), y.trunc(), y.frac()

    assert_matches_eager(model, torch.linspace(-40, 40, 200).bfloat16(), tolerance=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=needs_half)], ids=str)
def test_whole_quotients_round_what_eager_rounds(dtype):
    def model(x, y):
        return x // 0.3, torch.div(x, 0.3, rounding_mode="trunc"), torch.div(x, y, rounding_mode="trunc")

    x = (torch.arange(1, 60) * 0.3).to(dtype)
    x = x[x.float().frac() % 0.5 != 0]  # CUDA multiplies by the inverse, so a whole quotient may fall either way
    assert_matches_eager(model, x, torch.full_like(x, 0.3), tolerance=0)


def test_the_parts_of_a_transposed_convolution_are_not_rounded(has_bfloat16):
    x, weight = on_device([torch.tensor([[[127, 126]]]).bfloat16(), torch.tensor([[[-127, 127]]]).bfloat16()])
    assert runner(convert(lambda *both: F.conv_transpose1d(*both), x, weight))(x, weight)[0, 0, 1] == 127


def test_a_model_in_bfloat16(has_bfloat16):
    def model(x, convolution, norm, head):
        tokens = norm(convolution(x).relu().flatten(2).mT)[:, None]
        return head(F.scaled_dot_product_attention(tokens, tokens, tokens))

    net = Net(model, convolution=nn.Conv2d(3, 8, 3), norm=nn.LayerNorm(8), head=nn.Linear(8, 4)).bfloat16()
    x, other = floats(2, 3, 5, 5).bfloat16(), floats(1, 3, 5, 5).bfloat16()
    with checked_conversions():
        converted = assert_matches_eager(net, x, also=[[other]], tolerance=2**-5, max_batch_size=2)
    layers = _trt.layers_of(converted.network)
    kinds = {_trt.layer_type(layer) for layer in layers if layer.get_output(0).dtype.name == "BF16"} - {"CAST"}
    assert kinds == ({"CONVOLUTION", "MATRIX_MULTIPLY"} if has_bfloat16 else set())
    assert (converted.network.get_input(0).dtype.name == "BF16") == has_bfloat16


def test_an_autocast_region_keeps_the_range_of_bfloat16(has_bfloat16):
    def model(x, linear):
        with torch.autocast(DEVICE, torch.bfloat16):
            hidden = linear(x * 1e6)
        return hidden.float() / 1e6, (hidden / 1e6).tanh()

    with checked_conversions():
        assert_matches_eager(Net(model, linear=nn.Linear(8, 8)), floats(4, 8), tolerance=2**-5, fp16_mode=True)


def test_float64_keeps_its_dtype_at_the_boundary():
    def model(x, image, mean, linear):
        return linear(x).softmax(1), (image / 255 - mean).float(), image > mean * 255, x.argmax(1)

    net = Net(model, mean=torch.tensor([0.485, 0.456, 0.406], dtype=torch.float64), linear=nn.Linear(3, 4).double())
    x, image = torch.randn(5, 3, dtype=torch.float64), torch.randint(256, (4, 3), dtype=torch.uint8)
    with checked_conversions():
        assert_same(runner(convert(net, x, image))(*on_device([x * 3, image])), net(*on_device([x * 3, image])), 1e-5)


def test_float32_values_on_float64_thresholds_fall_on_eagers_side():
    def model(x, edges):
        pairs = (x, edges), (edges, x), (x.double()[None], 0.1), (x, edges[11])  # the last is compared in float32
        tests = torch.gt, torch.ge, torch.lt, torch.le, torch.eq, torch.ne
        searches = [torch.searchsorted(*pair, right=right) for pair in pairs[:2] for right in (False, True)]
        return [test(*pair) for test in tests for pair in pairs], searches, torch.bucketize(x, edges, right=True)

    edges = torch.arange(-10, 11, dtype=torch.float64) / 10
    assert_matches_eager(Net(model, edges=edges), edges.float())


def test_float64_that_float32_cannot_stand_for_is_refused_at_its_line():
    def cancels(x):
        far = x.double() + 1e9
        return (far - 1e9).float()

    assert_points_at(refusal(cancels, floats(8)), "far - 1e9")
    assert_points_at(refusal(lambda x: (x.double() * 99).exp().log(), floats(8)), ".exp()")
    assert "1e-300, which float32 cannot hold" in refusal(lambda x: x / (x.double().abs() + 1e-300), floats(8))
    assert "whole numbers apart" in refusal(lambda t: t * 2, floats(8).double() + 1.7e9)


@pytest.mark.parametrize("x", [floats(3, 256), (floats(3, 256).abs() * 60).to(torch.uint8)], ids=["floats", "bytes"])
def test_float64_that_guards_against_cancellation_is_refused(x):
    def by_squares(x):
        x = x.double()
        return (x * x).mean(1) - x.mean(1) ** 2

    assert "values that lie close together" in refusal(by_squares, x)
    assert not torch2trt.check(by_squares, on_device([x]))
    assert_matches_eager(lambda x: (x - x.double().mean(1, keepdim=True)).square().mean(1).float(), x)


UNDERFLOWING = {
    "a likelihood": lambda p: p.double().prod(1),
    "its logarithm": lambda p: p.double().prod(1).log().float(),
    "the likeliest": lambda p: p.double().prod(1).argmax(),
    "a few factors that are made large again": lambda p: p[:, :6].double().prod(1) ** (1 / 6),
}


@pytest.mark.parametrize("name", UNDERFLOWING)
def test_float64_that_guards_against_underflow_is_refused(name):
    assert_points_at(text := refusal(UNDERFLOWING[name], floats(3, 40).sigmoid()), "double()")
    assert "on smaller values" in text


def test_float64_that_only_shrinks_with_its_input_converts():
    assert_matches_eager(lambda x: (x.double() ** 4, x.double().softmax(1).argmax(1), x.double().norm()), floats(3, 40))


STANDARDISED = {
    "by hand": lambda x: (x - x.mean((1, 2), keepdim=True)) / (x.std((1, 2), keepdim=True) + 1e-8),
    "by a norm": lambda x: F.layer_norm(x, x.shape[1:], eps=1e-16),
}


@pytest.mark.parametrize("name", STANDARDISED)
def test_a_blank_frame_is_standardised_to_zeros_in_float64(name):
    model, x = lambda x: STANDARDISED[name](x.double()), floats(3, 31, 37)
    blank = torch.cat([torch.full_like(x[:1], 0.7), x[:1], torch.full_like(x[:1], 0.1)])
    assert_matches_eager(model, x, also=[[blank]])


def test_float64_that_would_magnify_a_blank_frames_rounding_is_refused():
    def model(x):
        deviation = x.double() - x.double().sum() / x.numel()
        return deviation / (deviation.abs().max() + 1e-8)

    assert "values that are all the same" in refusal(model, floats(31, 37))


def test_a_constant_sample_that_its_own_engine_would_not_take_is_refused():
    def phase(hertz):
        return (hertz.double().cumsum(0) / 2546).sin()

    assert "holds 440 throughout" in refusal(phase, torch.full([16000], 440.0))
    assert_matches_eager(phase, torch.ones(16000))


def test_a_determinant_in_float64_fails_the_call_where_float32_lacks_its_digits():
    regular = on_device(torch.tensor([[4.0, 1], [2, 3]]))
    run = runner(convert(lambda a: a.double().det(), regular))
    assert_same(run(regular * 2), regular.double().det() * 4, 1e-5)
    for nearly_one in (1 + 2**-22, 1.0001):
        with pytest.raises(ValueError, match="too nearly so for float32"):
            run(on_device(torch.tensor([[0.9, 0.9], [1, nearly_one]])))
    assert run(on_device(torch.zeros(2, 2))) == 0


def test_one_such_determinant_among_others_fails_the_call_only_before_a_pole():
    matrices = on_device(torch.tensor([[[4.0, 1], [2, 3]], [[0.9, 0.9], [1, 1.0001]]]))
    assert_same(runner(convert(lambda a: a.double().det(), matrices[[0, 0]]))(matrices), matrices.double().det(), 1e-5)
    run = runner(convert(lambda a: a.double().det().abs().log(), matrices[[0, 0]]))
    with pytest.raises(ValueError, match="too nearly so for float32"):
        run(matrices)


def test_fourth_powers_in_float64_fail_a_call_only_where_they_vanish():
    def kurtosis(x):
        return (x.double() ** 4).mean() / (x.double() ** 2).mean() ** 2

    x = floats(64)
    run = runner(assert_matches_eager(kurtosis, x, also=[[x * 1e-5]]))
    with pytest.raises(ValueError, match="too small for float32"):
        run(on_device(x * 1e-11))


def test_a_float64_frame_is_stretched_between_its_extremes():
    x = floats(9).double()
    model = lambda x: (x - x.min().item()) / (x.max().item() - x.min().item() + 1e-8)  # noqa: E731
    assert_same(runner(convert(model, x))(on_device(x)), model(on_device(x)), 1e-5)


GREY = torch.tensor([0.299, 0.587, 0.114], dtype=torch.float64)
TIED = {
    "truncated": lambda n: (n.double() * 0.7).long(),
    "floored": lambda n: (n * torch.tensor([0.29], dtype=torch.float64, device=n.device)).floor(),
    "moved": lambda n: (n.double().sum() * 0.35).expand(3)[1:].int(),
    "compared": lambda n: n.double() * 0.1 > 0.3,
    "of two": lambda n: (n[0].double() * 0.1 + n[1].double() * 0.2).ceil().long(),
    "of a sum": lambda n: (torch.where(n > 0, n.double() * 3, 1.0).sum() * 0.7).long(),
    "counted in floats": lambda n: ((n.repeat(50) > 1).float().sum().double() * 0.7).long(),
    "frames of audio": lambda n: (n.double() / 16000 * 25).long(),
    "cancelled": lambda n: n.double() * 0.1 - 0.3 > 0,
    "signed": lambda n: (n.double() * 0.1 - 0.3).sgn(),
    "stacked": lambda n: torch.stack([n.double() * 0.5, n.double() * 0.7]).long(),
    "of two counts": lambda n: n[0].double() > n[1].double() * 0.7,
    "made whole": lambda n: (n.float().softmax(0).mul(99).floor().double() * 0.7).long(),
    "grey": lambda n: (n.byte().repeat(3).view(2, 3).double() @ GREY.to(n.device)).byte(),
    "per cent": lambda n: ((n.repeat(50) > 4).double().mean() * 100).long(),
}


@pytest.mark.parametrize("name", TIED)
def test_float64_whose_rounding_decides_a_step_of_whole_numbers_is_refused(name):
    text = refusal(TIED[name], torch.tensor([1, 2]))
    assert "float64" in text
    assert_points_at(text, name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_float_input_is_taken_for_whole_numbers_whatever_its_sample_holds(dtype):
    assert "needs float64 to round" in refusal(TIED["truncated"], torch.tensor([1.5, 200.5], dtype=dtype))
    for sample in ([1, 1], [1.5, 2.5]):
        run = runner(assert_matches_eager(TIED["truncated"], torch.tensor(sample, dtype=dtype)))
        with pytest.raises(OverflowError):
            run(on_device(torch.tensor([90, 1], dtype=dtype)))
    assert_matches_eager(lambda x: (x.double() * 10).long(), torch.tensor([1.53, 2.57], dtype=dtype))


def test_a_normalised_image_is_made_pixels_again_in_float64():
    model = lambda x: ((x.double() * 0.224 + 0.456) * 255).round().clamp(0, 255).byte()  # noqa: E731
    assert_matches_eager(model, floats(3, 8))


def test_a_large_image_may_have_near_ties_where_it_is_rounded_in_float64():
    model, x = as_module(lambda x: ((x.double() + 1) * 127.5).round().float() / 255), on_device(torch.rand(3, 224, 224))
    assert (((x + 1) * 127.5).round() != ((x.double() + 1) * 127.5).round()).any()
    with checked_conversions():
        errors = (runner(convert(model, x))(x) - model(x)).abs() * 255
    assert errors.max() < 1.01 and (errors > 0.01).sum() < 30


def test_whole_numbers_that_are_made_of_a_small_float_input_are_tried_too():
    model = lambda x: ((x * 128).floor().double() * 0.7).long()  # noqa: E731
    assert "needs float64 to round" in refusal(model, torch.tensor([0.1, 0.2]))


def test_a_large_result_may_not_have_many_ties():
    assert "needs float64 to round" in refusal(TIED["truncated"], torch.ones(2000, dtype=torch.uint8))


def test_float64_of_whole_numbers_converts_where_float32_takes_the_same_steps():
    def model(n):
        wide = n.double()
        return (
            (wide / 4).ceil().long(),
            (wide * 0.25).long(),
            wide * 0.7,
            wide * 0.1 > 0.55,
            (wide * 0.7 + 0.05).floor(),
        )

    assert_matches_eager(model, torch.tensor([90, 7, 170]), also=[[torch.tensor([0, 12, 6])]])


def test_whole_numbers_are_tried_only_as_far_as_they_go():
    def model(pixels, scores):
        counts = (scores > 0).sum(1), scores.argmax(1), pixels.long().clamp(0, 50)
        return (pixels.double() / 255 * 100).long(), [(n.double() * 0.7).long() for n in counts]

    assert_matches_eager(model, torch.arange(256).byte(), floats(4, 80))


@pytest.mark.skipif(torch.__version__ < "2.2", reason="older torch takes only plain numbers for the ends")
def test_check_finds_float64_that_only_a_decomposition_has():
    ends = on_device(torch.tensor([0, 30]))
    verdict = torch2trt.check(lambda n: torch.linspace(n[0], n[1], 31, dtype=torch.int64), [ends])
    assert not verdict and "needs float64 to round" in verdict.text


def test_a_near_tie_by_accident_is_no_reason_to_refuse():
    weights = on_device(torch.randn(3, 2, dtype=torch.float64))
    assert_matches_eager(lambda pixels: (pixels.double() @ weights).round(), torch.arange(12).view(4, 3).byte() * 20)


def test_a_dynamic_size_is_tried_throughout_its_range():
    def model(x):
        return x[(torch.tensor([0.1, 0.7], dtype=torch.float64, device=x.device) * x.shape[0]).long()]

    assert_matches_eager(model, floats(8), also=[[floats(80)]], min_shapes=[(2,)], max_shapes=[(89,)])
    assert "63 in float32 and 62 in float64" in refusal(model, floats(8), min_shapes=[(2,)], max_shapes=[(90,)])


def test_a_later_input_that_float32_cannot_hold_raises():
    x = on_device(floats(8).double())
    converted = convert(lambda t: t - t[0], x)
    run = runner(converted)
    assert_same(run(x * 20), x * 20 - x[0] * 20, 1e-5)
    for beyond in (x + 1.7e9, x + 1e5, x * 1e300):
        with pytest.raises(OverflowError, match="float32 was found to be enough"):
            run(beyond)
    with pytest.raises(ValueError, match="too near 0"):
        run(x * 1e-300)
    signature = engine_of(converted).signature
    assert Signature.from_dict(signature.to_dict()).limits == signature.limits


CANCELLING = {
    "a difference": lambda a, b: a - a[0],
    "two inputs": lambda a, b: a - b,
    "an origin": lambda a, b: a - 2.1,
    "made large again": lambda a, b: (a - a.mean()) / (a.std() + 1e-12) + 5,
    "a comparison": lambda a, b: a > b,
    "above a threshold": lambda a, b: a > 2.1,
    "below a threshold": lambda a, b: a < 2.1,
    "one side of an origin": lambda a, b: (a - 2.1).relu(),
}


@pytest.mark.parametrize("name", CANCELLING)
def test_later_values_that_lie_too_close_together_for_float32_raise(name):
    forward = CANCELLING[name]
    a, b = on_device(list(torch.randn(2, 32, dtype=torch.float64)))
    run = runner(convert(forward, a, b))
    assert_same(run(a / 3, b / 3), forward(a / 3, b / 3), 1e-5)
    for closeness in (1e-5, 1e-10):
        with pytest.raises(ValueError, match=r"digits of input_0.* that float32 does not have"):
            run(2.1 + a * closeness, 2.1 + b * closeness)


def test_close_values_pass_where_their_last_digits_do_not_matter():
    def forward(x):
        return x.mul_(2).sin()

    x = on_device(torch.randn(32, dtype=torch.float64))
    run, ours, eagers = runner(convert(forward, x.clone())), 2.1 + x * 1e-10, 2.1 + x * 1e-10
    assert_same((run(ours), ours), (forward(eagers), eagers), 1e-5)
    assert not runner(convert(lambda t: t - t[0], x))(torch.full_like(x, 0.1)).any()


def test_values_just_within_the_limit_are_not_moved_beyond_it():
    x = on_device(torch.rand(32, dtype=torch.float64))
    converted = convert(lambda t: t * 2, x)
    near = engine_of(converted).signature.limits["input_0"].magnitude * (1 - x * 1e-6)
    assert_same(runner(converted)(near), near * 2, 1e-5)


def test_integers_that_become_float64_have_a_limit_too():
    ticks = on_device(torch.arange(8) * 3)
    run = runner(convert(lambda t: t.double().diff(), ticks))
    with pytest.raises(OverflowError, match="float32 was found to be enough"):
        run(ticks + 1_700_000_000)


def test_float64_that_is_at_once_made_float32_needs_no_limit():
    x = on_device(floats(2, 4).double())
    run = runner(convert(lambda x: x.t().float() + 1, x))
    for scale in (1e-300, 1.7e9):
        assert_same(run(x * scale), (x * scale).t().float() + 1, 1e-6)
