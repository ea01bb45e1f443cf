"""With no inner engine, TensorRT 8 keeps float32 values beside half precision only in small compiled regions."""

from collections import Counter

import pytest
import torch
from torch import nn

import torch2trt
from support import assert_same, convert, needs_half, on_device, runner
from support.float32_parts import PLACES, needs_weak_typing_or_no_gpu, whole, with_whole_weights
from support.machine import HAS_GPU
from support.networks import computes_in_half
from support.regions import MOST_EDGES, edge_counts
from torch2trt import _trt, tensorrt_converter, trt
from torch2trt._build import building
from torch2trt._lower import fences
from torch2trt._trt.weak_typing import UnsafeInHalf

pytestmark = [needs_half, needs_weak_typing_or_no_gpu, pytest.mark.filterwarnings("error:torch2trt tries")]
IN_HALF = {"fp16_mode": True, "widen_sums": False, "plugins": False}
MANY = MOST_EDGES + 2


@pytest.fixture(autouse=True)
def regions(monkeypatch):
    """The edges of each build's largest region. With no GPU, a build fails where it does on TensorRT 8."""
    largest, built = [], building.built

    def built_as_by_tensorrt_8(made, messages):
        largest.append(max(edge_counts(made.network)))
        has_plain_loops = (
            _trt.count_layers(made.network, "LOOP_OUTPUT") and not made.request.options.edges_between_fences
        )
        if made.is_rounded and (largest[-1] > MOST_EDGES or has_plain_loops) and not HAS_GPU:
            raise UnsafeInHalf("only in half precision")
        return built(made, messages)

    monkeypatch.setattr(building, "built", built_as_by_tensorrt_8)
    return largest


def with_a_head(function, **members):
    return with_whole_weights(function, head=nn.Conv2d(8, 8, 1), places=PLACES, **members)


def assert_kept_in_half(regions, model, *calls, tolerance=0, builds=2, **options):
    converted = convert(model, *calls[0], **IN_HALF, **options)
    assert len(regions) == builds and regions[-1] <= MOST_EDGES
    assert "precision: half" in repr(converted) and computes_in_half(converted.network)
    for inputs in calls:
        assert_same(runner(converted)(*inputs), model(*inputs), tolerance)
    return converted


def kinds_in_fences(converted):
    return Counter(_trt.layer_type(x) for x in _trt.layers_of(converted.network) if x.name.startswith("fence"))


def selections(x, head, places):
    y = head(x).flatten(1)
    return [torch.where(y > n - 9, places + n, -places) for n in range(MANY)]


def test_results_of_every_dtype_side_by_side(regions):
    def forward(x, pixels, head, places):
        y = head(x).flatten(1)
        chosen = [(y > n, torch.where(y > n, places, -places), (y > n).long() + 4096) for n in range(6)]
        return chosen, torch.where(y > 0, pixels, pixels[0]), y.half()

    pixels = on_device(torch.arange(192, 256).byte())
    assert_kept_in_half(regions, with_a_head(forward), *([x, pixels] for x in whole(2, 1, 8, 2, 4)))


def test_at_fixed_shapes_a_fence_takes_no_sum(regions):
    kinds = kinds_in_fences(assert_kept_in_half(regions, with_a_head(selections), [whole(1, 8, 2, 4)]))
    assert kinds["POOLING"] == 1 and not kinds["REDUCE"]


def test_many_results_that_are_empty(regions):
    def forward(x, head, places):
        return [(y, y[:0] + 1) for y in selections(x, head, places)]

    assert_kept_in_half(regions, with_a_head(forward), [whole(1, 8, 2, 4)])


def test_many_values_that_are_used_on_both_sides_of_a_topk(regions):
    def forward(x, head, places):
        parts = selections(x, head, places)
        best = sum(parts).topk(2).values[:, 1:]
        return sum(torch.minimum(y, best - n) for n, y in enumerate(parts))

    assert_kept_in_half(regions, with_a_head(forward), [whole(1, 8, 2, 4)])


def test_many_inputs_that_are_bytes(regions):
    def forward(cameras, head, places):
        return head(torch.cat([images.float() - 2 for images in cameras]))

    assert_kept_in_half(regions, with_a_head(forward), [list(whole(MANY, 1, 8, 2, 2).abs().byte())])


@pytest.mark.parametrize("count, builds, in_the_engine", [(1, 2, trt.uint8), (MANY, 3, trt.float32)])
def test_results_that_are_bytes(regions, count, builds, in_the_engine):
    def forward(x, head, places):
        chosen = selections(x, head, places)
        return [(y > 0).byte() * 255 for y in chosen[:count]], chosen[count:]

    converted = assert_kept_in_half(regions, with_a_head(forward), [whole(1, 8, 2, 4)], builds=builds)
    assert converted.network.get_output(0).dtype == in_the_engine


def test_bytes_that_are_returned_as_they_are_or_written_to(regions):
    def forward(x, ages, cameras, head, places):
        ages += 1
        return head(x), list(cameras)

    model, x, cameras = with_a_head(forward), whole(1, 8, 2, 4), list(whole(MANY // 2, 4).abs().byte())
    ages = on_device(torch.tensor([7, 255]).byte())
    converted = convert(model, x, ages.clone(), cameras, **IN_HALF)
    assert regions[-1] <= MOST_EDGES and computes_in_half(converted.network)
    assert_same(runner(converted)(x, ages, cameras), model(x, ages.clone(), cameras), 0)
    dtypes = [converted.network.get_output(number).dtype for number in (1, len(cameras) + 1)]
    assert ages.tolist() == [8, 0] and dtypes == [trt.float32, trt.uint8]


def test_many_inputs_that_are_joined_keep_their_checks(regions):
    def forward(x, rows, head, places):
        y = head(x).flatten()
        return torch.stack([torch.where(y[:2] > 0, places[each], -places[each]) for each in rows])

    rows = [on_device(torch.tensor([n, 63 - n])) for n in range(MANY)]
    converted = assert_kept_in_half(regions, with_a_head(forward), [x := whole(1, 8, 2, 4), rows])
    with pytest.raises(IndexError, match=r"places\[each\]"):
        runner(converted)(x, [*rows[:-1], rows[-1] + 64])


def test_dynamic_shapes(regions):
    def forward(x, head, places):
        parts = selections(x, head, places)
        rest = parts[0][1:]  # which may be empty
        return parts, torch.cat(parts[:3], 1), [rest + n for n in range(MANY)], parts[1] * x.shape[0]

    calls = [[whole(count, 8, 2, 4)] for count in (2, 1, 3)]
    assert_kept_in_half(regions, with_a_head(forward), *calls, max_batch_size=3)


def test_nan_infinities_and_minus_zero_pass_unchanged(regions):
    odd = on_device(torch.tensor([float("nan"), float("inf"), -0.0, 1e-30] * 16))

    def forward(x, odd, head, places):
        return selections(x, head, places), torch.where(head(x).flatten() > -99, odd, places)

    converted = assert_kept_in_half(regions, with_a_head(forward), [x := whole(1, 8, 2, 4), odd])
    assert runner(converted)(x, odd)[1][2].signbit()


def stepped(x, places):
    return [torch.from_numpy((x > 0).cpu().numpy()).to(x.device) * each for each in places]


def test_a_custom_converters_own_layers(regions):
    @tensorrt_converter(stepped)
    def convert_stepped(ctx):
        x, network = ctx.method_args[0]._trt, ctx.network
        zero = network.add_elementwise(x, x, trt.ElementWiseOperation.SUB).get_output(0)
        is_positive = network.add_elementwise(x, zero, trt.ElementWiseOperation.GREATER).get_output(0)
        for result, places in zip(ctx.method_return, ctx.method_args[1]):
            result._trt = network.add_select(is_positive, places._trt, zero).get_output(0)

    model, x = with_a_head(lambda x, given, head, places: stepped(head(x), given)), whole(1, 8, 2, 4)
    assert_kept_in_half(regions, model, [x, [torch.full_like(x, 2049.125 + n) for n in range(MANY // 2)]])


def flattened(x):
    return torch.from_numpy(x.cpu().numpy().reshape(len(x), -1)).to(x.device)


def test_a_shape_that_is_computed_after_its_reader_gets_no_fence(regions):
    @tensorrt_converter(flattened)
    def convert_flattened(ctx):
        layer = ctx.network.add_shuffle(ctx.method_args[0]._trt)
        shapes.append(ctx.network.add_shape(ctx.method_args[0]._trt))
        readers.append(ctx.network.add_slice(shapes[-1].get_output(0), (0,), (2,), (1,)))
        layer.set_input(1, readers[-1].get_output(0))
        ctx.method_return._trt = layer.get_output(0)

    def forward(x, head, places):
        return [flattened(y[..., None]) for y in selections(x, head, places)]

    shapes, readers = [], []
    assert_kept_in_half(regions, with_a_head(forward), [whole(2, 8, 2, 4)], max_batch_size=2)
    assert [x.get_input(0).name for x in readers[-MANY:]] == [x.get_output(0).name for x in shapes[-MANY:]]


def test_a_half_model_tries_each_setting_once(monkeypatch):
    def fail(made, messages):
        tried.append(made.request.options.edges_between_fences)
        raise UnsafeInHalf("only in half precision")

    tried = []
    monkeypatch.setattr(building, "built", fail)
    with pytest.warns(UserWarning, match="without fp16_mode"), pytest.raises(UnsafeInHalf):
        convert(nn.Conv2d(8, 8, 1).half(), whole(1, 8, 2, 2).half(), **IN_HALF)
    assert tried == [None, 12, 6, 6]


def test_where_a_region_is_still_too_large_they_are_set_closer(regions, monkeypatch):
    monkeypatch.setattr(fences, "MOST_EDGES", (2 * MANY, fences.MOST_EDGES[-1]))
    model, x = with_a_head(selections), whole(1, 8, 2, 4)
    converted = convert(model, x, **IN_HALF)
    assert [count > MOST_EDGES for count in regions] == [True, True, False] and computes_in_half(converted.network)
    assert_same(runner(converted)(x), model(x), 0)


def test_a_refit(regions):
    model, x = with_a_head(selections), whole(1, 8, 2, 4)
    converted = assert_kept_in_half(regions, model, [x], refittable=True)
    model.head.weight.data.neg_()
    torch2trt.refit(model, converted, [x])
    assert "precision: half" in repr(converted)
    assert_same(runner(converted)(x), model(x), 0)


def test_refittable_convolutions_that_carry_nan(regions):
    def forward(x, heads):
        return [head(x.sqrt()) for head in heads]

    model = with_whole_weights(forward, heads=nn.ModuleList(nn.Conv2d(8, 8, 1) for _ in range(6)))
    x = whole(1, 8, 2, 4).square()
    x[0, 0, 0, 0] = -1
    assert_kept_in_half(regions, model, [x], [x.flip(3)], tolerance=1e-3, refittable=True)


def test_a_detector_that_fits_one_region_gets_only_counted_loops(regions):
    ops = pytest.importorskip("torchvision.ops")

    def forward(images, head, places):
        rows = head(images)[0].flatten(1).t()
        corners = rows[:, :2] + places[1:3]
        boxes, keep = torch.cat([corners, corners + 9], 1), rows[:, 2] > 0
        boxes, scores = boxes[keep], rows[:, 3][keep]
        kept = ops.nms(boxes, scores, 0.4)
        return boxes[kept], scores[kept], kept

    images = whole(3, 1, 8, 6, 6)
    converted = assert_kept_in_half(regions, with_a_head(forward), *([x] for x in (*images, images[0] * 0)))
    assert not kinds_in_fences(converted)["POOLING"]


def test_nms_follows_a_chain_through_all_its_boxes(regions):
    """Each box overlaps only its neighbours, so each round settles one more."""
    ops = pytest.importorskip("torchvision.ops")

    def forward(x, boxes, head, places):
        return boxes[ops.nms(boxes, -boxes[:, 0], 0.2)], head(x)

    def row(count, spacing):
        lefts = PLACES[1] + spacing * torch.arange(count)[:, None]
        return on_device(torch.cat([lefts, lefts * 0, lefts + 10, lefts * 0 + 10], 1))

    x, shapes = whole(1, 8, 2, 2), {"min_shapes": [(1, 8, 2, 2), (1, 4)], "max_shapes": [(1, 8, 2, 2), (200, 4)]}
    calls = [[x, row(count, spacing)] for count, spacing in ((9, 5), (30, 5), (200, 5), (199, 5), (200, 20), (1, 5))]
    converted = assert_kept_in_half(regions, with_a_head(forward), *calls, **shapes)
    limits = [_trt.downcast(x) for x in _trt.layers_of(converted.network) if _trt.layer_type(x) == "TRIP_LIMIT"]
    assert [limit.kind.name for limit in limits] == ["COUNT"] * 3


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_float32_recurrent_layer(regions, is_dynamic):
    def forward(x, rnn, head, places):
        return rnn(head(x).flatten(1)[:, None, :8] / 64)[0]

    model = with_a_head(forward, rnn=nn.LSTM(8, 8))
    calls = [[whole(length, 8, 2, 2)] for length in ((3, 1, 6) if is_dynamic else (3,))]
    shapes = {"max_batch_size": 6} if is_dynamic else {}
    assert_kept_in_half(regions, model, *calls, tolerance=1e-5, keep_float32=["rnn"], **shapes)
