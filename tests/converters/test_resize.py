"""Which route a resize takes, and the corners in which torch's CUDA kernels have rules of their own."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from support import HAS_GPU, assert_matches_eager, assert_same, convert, floats, layer_types, on_device, refusal, runner
from torch2trt import trt
from torch2trt._ir.sizes import AxisRanges, Size, evaluate, is_float
from torch2trt._lower.integer_sizes import integer_form
from torch2trt.converters.resize.layer import Kind, picks_torchs_pixels

# Every pair of lengths up to 128 at which TensorRT 8.5's layer was measured to pick another pixel than nearest-exact.
WRONG_IN_THE_LAYER = [(2, 25), (2, 31), (2, 49), (2, 67), (2, 71), (2, 101), (4, 50), (4, 62), (4, 98)]
WRONG_IN_THE_LAYER += [(6, 75), (6, 93), (8, 100), (8, 124), (10, 125)]
EVERYDAY = [
    {"scale_factor": 2},
    {"size": (9, 4)},
    {"scale_factor": 2, "mode": "nearest-exact"},
    {"scale_factor": 2, "mode": "bilinear"},
    {"size": (9, 4), "mode": "bilinear", "align_corners": True},
    {"scale_factor": 1.7, "mode": "bilinear", "recompute_scale_factor": True},
    {"size": (9, 4), "mode": "bicubic"},
    {"size": (9, 11), "mode": "bilinear", "antialias": True},
    {"scale_factor": 2, "mode": "bicubic", "antialias": True},
]


def everyday(x):
    return [F.interpolate(x, **arguments) for arguments in EVERYDAY]


def test_an_everyday_resize_is_one_layer():
    converted = assert_matches_eager(everyday, floats(1, 2, 5, 7))
    assert layer_types(converted) == ["RESIZE"] * len(EVERYDAY)
    assert [route.route for route in converted.routes] == ["layer"] * len(EVERYDAY)


def test_an_everyday_resize_with_dynamic_shapes_is_one_layer_and_its_shape():
    types = layer_types(
        assert_matches_eager(everyday, floats(1, 2, 5, 7), max_batch_size=3, also=[[floats(3, 2, 5, 7)]])
    )
    assert types.count("RESIZE") == len(EVERYDAY)
    assert "GATHER" not in types


def test_whole_factors_are_given_as_scales():
    def forward(x):
        return F.interpolate(x, scale_factor=(2, 3)), F.interpolate(
            x, (x.shape[2] * 2, x.shape[3] * 3), mode="bilinear"
        )

    converted = convert(forward, floats(1, 2, 5, 7))
    assert layer_types(converted) == ["RESIZE"] * 2
    for layer in map(converted.network.get_layer, range(2)):
        layer.__class__ = trt.IResizeLayer
        assert list(layer.scales) == [1, 1, 2, 3]


def test_exact_layers_has_no_resize_layer_at_all():
    def forward(x):
        return everyday(x), x.masked_fill(x > 0, -math.inf)

    converted = assert_matches_eager(forward, floats(1, 2, 5, 7), resize="exact-layers")
    assert "RESIZE" not in layer_types(converted)
    assert {route[2:] for route in converted.routes} == {("exact-layers", 'resize="exact-layers" was passed')}


def test_the_result_says_which_route_each_resize_took_and_why():
    def forward(x):
        same = F.interpolate(x, (5, 7), mode="bilinear")
        return F.interpolate(same, scale_factor=1.7), F.interpolate(x, (2, 2), mode="bilinear", antialias=True)

    converted = convert(forward, floats(1, 2, 5, 7))
    copy, factor, antialias = converted.routes
    assert copy.route == "copy"
    assert f"{__file__} line {forward.__code__.co_firstlineno + 2}" in factor.where
    assert str(factor).startswith("F.interpolate(float32[1, 2, 5, 7]) in ")
    assert str(factor).endswith(
        "exact-layers, because the resize layer samples elsewhere than torch from 5 to 8 pixels"
    )
    assert "no antialiasing" in antialias.reason


def test_a_route_that_does_not_exist():
    with pytest.raises(ValueError, match="not 'exact'"):
        convert(everyday, floats(1, 2, 5, 7), resize="exact")


@pytest.mark.skipif(HAS_GPU, reason="eager CUDA refuses this itself")
def test_what_only_the_cpu_can_resize_is_refused():
    image = torch.ones(1, 3, 4, 4, dtype=torch.uint8)
    assert "only for floats" in refusal(lambda x: F.interpolate(x, (8, 8), mode="bilinear"), image)


def test_the_pairs_that_the_layer_gets_wrong_are_known():
    pairs = [(source, target) for source in range(1, 129) for target in range(1, 129)]
    assert [
        pair for pair in pairs if not picks_torchs_pixels(Kind("nearest-exact"), *pair, None, 2)
    ] == WRONG_IN_THE_LAYER


def float32_pixels(source, target, offset):
    places = np.arange(target, dtype=np.float32) + np.float32(offset)
    return (places * (np.float32(source) / np.float32(target))).astype(int).clip(max=source - 1).tolist()


@pytest.mark.parametrize("resize", ["auto", "exact-layers"])
def test_fixed_lengths_at_which_rounding_decides(resize):
    """Besides the layer's own faults, pairs where float32 and exact arithmetic differ, and a large whole factor."""
    forms = [("nearest-exact", *pair) for pair in [*WRONG_IN_THE_LAYER, (2, 41), (2, 47)]]
    forms += [("nearest", *pair) for pair in [(2, 82), (14, 46), (26, 22), (3, 123)]]

    def forward(x):
        return [F.interpolate(x[..., :source], (1, target), mode=mode) for mode, source, target in forms]

    x = on_device(torch.arange(26.0).view(1, 1, 1, 26))
    got = runner(convert(forward, x, resize=resize))(x)
    assert [y.flatten().tolist() for y in got] == [float32_pixels(a, b, 0.5 * (m != "nearest")) for m, a, b in forms]
    if HAS_GPU:
        assert_same(got, forward(x), 0)


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["fixed", "dynamic"])
def test_cuda_copies_only_in_some_kernels_when_a_factor_keeps_the_length(is_dynamic):
    """The CPU has other rules here, so the values are written out."""
    copied, nearest, blended = [0, 1, 2, 3], [0, 0, 1, 2], [0, 0.70968, 1.51613, 2.32258]

    def forward(x):
        line, volume = x[:, :, 0], x[None]
        return [
            *(F.interpolate(y, scale_factor=1.24) for y in (line, volume)),
            F.interpolate(x, scale_factor=(2.0, 1.24)),
            F.interpolate(line, scale_factor=1.24, mode="linear"),
            F.interpolate(x, scale_factor=1.24, mode="bicubic"),
            F.interpolate(x, scale_factor=(2.0, 1.24), mode="bilinear"),
            F.interpolate(x, scale_factor=1.24, mode="bilinear", antialias=True),
        ]

    x = on_device(torch.arange(4.0).expand(1, 1, 4, 4))
    shapes = {"min_shapes": [(1, 1, 2, 2)], "max_shapes": [(1, 1, 9, 9)]} if is_dynamic else {}
    for call in [runner(convert(forward, x, **shapes)), *[forward] * HAS_GPU]:
        rows = torch.stack([y.flatten()[:4] for y in call(x)]).cpu()
        assert_same(rows, torch.tensor([nearest, nearest, copied, copied, copied, blended, blended]), 1e-5)


@pytest.mark.parametrize("rounding", ["trunc", "ceil", "round"])
def test_a_scaled_length_is_rounded_as_in_double_at_every_length(rounding):
    ranges, lengths = AxisRanges({"n": (1, 4096)}), {"n": np.arange(1, 4097)}
    factors = [*(n / 100 for n in range(1, 300, 7)), 0.7, 1.1, 1 / 3, 0.3333, 2**0.5, math.pi, 518.1 / 37]
    for factor in factors:
        size = Size(rounding, (Size("*", (Size.axis("n"), factor)),))
        exact = integer_form(size, ranges)
        assert not is_float(exact)
        assert rounding not in str(exact)
        assert np.array_equal(evaluate(exact, lengths), evaluate(size, lengths)), factor


def test_a_factor_that_no_fraction_matches():
    def forward(x):
        return F.interpolate(x, scale_factor=0.7), F.interpolate(x, scale_factor=0.7, mode="linear", align_corners=True)

    exceptions = [n for n in range(2, 4097) if int(n * 0.7) != n * 7 // 10]
    assert len(exceptions) == 70
    converted = runner(convert(forward, floats(1, 1, 50), min_shapes=[(1, 1, 2)], max_shapes=[(1, 1, 4096)]))
    for length in range(4, 4097) if HAS_GPU else [*exceptions[::7], 80, 100, 4096]:
        x = on_device(torch.rand(1, 1, length))
        (picked, blended), (want_picked, want_blended) = converted(x), forward(x)
        assert torch.equal(picked, want_picked)
        assert_same(blended, want_blended, max(1e-5, length * 2.0**-22))


def test_no_tensor_of_a_4k_resize_is_a_dense_matrix():
    def forward(x):
        shrunk = [F.interpolate(x, (3, 1000), mode=mode, antialias=mode != "area") for mode in ("area", "bicubic")]
        return shrunk, F.interpolate(x, (3, 4096), mode="bicubic")

    network = convert(forward, torch.ones(1, 1, 4, 3840), resize="exact-layers").network
    shapes = [network.get_layer(index).get_output(0).shape for index in range(network.num_layers)]
    assert max(math.prod(shape) for shape in map(tuple, shapes)) <= 8 * 4 * 4096
