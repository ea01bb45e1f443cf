import pytest
import torch
import torch.nn.functional as F

import torch2trt
from cases import AWKWARD_ROWS, CASE_NAMES, CASES
from support import (
    assert_matches_eager,
    assert_points_at,
    convert,
    floats,
    layer_types,
    needs_half,
    on_device,
    refusal,
    runner,
)


@pytest.mark.parametrize("name", CASE_NAMES)
def test_matches_eager(name):
    case = CASES[name]
    assert_matches_eager(case.model, *case.inputs, **case.options)


@pytest.mark.parametrize(
    "arguments",
    [
        {"scale_factor": 2},
        {"size": (9, 4)},
        {"scale_factor": 2, "mode": "bilinear"},
        {"size": (9, 4), "mode": "bilinear", "align_corners": True},
    ],
    ids=str,
)
def test_interpolate_is_one_resize_layer(arguments):
    assert layer_types(convert(lambda x: F.interpolate(x, **arguments), floats(1, 2, 5, 7))) == ["RESIZE"]


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float16, marks=needs_half)], ids=str)
def test_topk_indices_are_valid_and_distinct_among_ties(dtype):
    x = on_device(AWKWARD_ROWS.to(dtype))
    for values, indices in runner(convert(lambda x: (x.topk(4), x.topk(4, largest=False)), x))(x):
        torch.testing.assert_close(x.gather(1, indices), values, rtol=0, atol=0, equal_nan=True)
        assert all(len(set(row)) == 4 for row in indices.tolist())


def test_selection_on_seeded_rows_of_special_values():
    pool = torch.cat([AWKWARD_ROWS.flatten(), floats(20)])
    x = pool[torch.randint(len(pool), (2000, 7))]
    assert_matches_eager(
        lambda x: (x.argmax(1), x.argmin(1), x.topk(4).values, x.topk(4, largest=False).values), x, tolerance=0
    )


def test_resizes_at_seeded_sizes():
    def resize(x, like):
        size = like.shape[2:]
        return F.interpolate(x, size), [F.interpolate(x, size, None, "bilinear", align) for align in (False, True)]

    sizes = torch.randint(1, 129, (60, 2, 2)).tolist()
    also = [[floats(1, 1, *source), floats(1, 1, *target)] for source, target in sizes]
    shapes = {"min_shapes": [(1, 1, 1, 1)] * 2, "max_shapes": [(1, 1, 128, 128)] * 2}
    assert_matches_eager(resize, floats(1, 1, 9, 7), floats(1, 1, 20, 30), also=also, **shapes)


REFUSED = {
    "mode='bicubic'": lambda x: F.interpolate(x, (8, 8), mode="bicubic"),
    "mode='nearest-exact'": lambda x: F.interpolate(x, (8, 8), mode="nearest-exact"),
    "mode='area'": lambda x: F.interpolate(x, (2, 2), mode="area"),
    "antialias=True": lambda x: F.interpolate(x, (2, 2), mode="bilinear", antialias=True),
    "scale_factor=1.7 and a length of 5": lambda x: F.interpolate(x, scale_factor=1.7),
    "scale_factor=0.5 and a length of 5": lambda x: F.interpolate(x, scale_factor=0.5, mode="bilinear"),
    "k=3841": lambda x: x.expand(1, 200, 5, 5).flatten().topk(3841),
    "topk of integers": lambda x: x.long().topk(2),
    "result 1 is not supported": lambda x: F.max_pool2d(x, 2, return_indices=True),
    "dilation": lambda x: F.max_pool2d(x, 2, dilation=2),
    "divisor_override": lambda x: F.avg_pool2d(x, 2, divisor_override=3),
    "count_include_pad=False": lambda x: F.avg_pool2d(x, 2, 2, 1, ceil_mode=True),
    "divide a fixed input size": lambda x: F.adaptive_avg_pool2d(x, 2),
    "transposed": lambda x: F.conv_transpose2d(x, torch.ones(1, 1, 2, 2, device=x.device)),
    "weight is computed from the inputs": lambda x: F.conv2d(x, x),
    "only for int32 and int64": lambda x: x % 2,
    "only for bool": lambda x: x.int() & x.int(),
    "negative padding": lambda x: F.pad(x, (-1, 0)),
    "float64": lambda x: x.double().sum().float(),
    "random numbers": lambda x: x + torch.rand_like(x),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_form_that_would_be_wrong_is_refused_at_its_line(reason):
    message = refusal(REFUSED[reason], floats(1, 1, 5, 5))
    assert reason in message.split("\n")[2]
    assert_points_at(message, reason)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda x: F.interpolate(x, scale_factor=0.5, mode="bilinear"), "a length of 5"),
        (lambda x: F.interpolate(x, scale_factor=0.7, mode="bilinear", align_corners=True), "rounds the length 90"),
        (lambda x: x.topk(x.shape[3] // 2), "k depends on a dynamic size"),
        (lambda x: x[..., :: x.shape[3]], "step depends on a dynamic size"),
        (lambda x: F.max_pool2d(x, 4).squeeze(3), "drops an axis only when"),
    ],
)
def test_a_form_that_is_wrong_somewhere_in_the_shape_range_is_refused(model, reason):
    shapes = {"min_shapes": [(1, 1, 10, 4)], "max_shapes": [(1, 1, 10, 100)]}
    assert reason in refusal(model, floats(1, 1, 10, 10), **shapes)


def test_topk_keeps_its_field_names():
    x = on_device(floats(2, 5))
    best = torch2trt.reference(convert(lambda x: x.topk(2), x))(x)
    assert torch.equal(best.values, x.topk(2).values)
    assert torch.equal(best.indices, x.topk(2).indices)
