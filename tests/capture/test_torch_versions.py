"""What capture relies on in torch's private parts. scripts/torch_versions.py runs this on each version."""

import builtins
import gc
import math
import operator
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import torch2trt
from support import assert_matches_eager, assert_points_at, assert_same, convert, floats, on_device, refusal, runner
from torch2trt._base.errors import Location
from torch2trt._capture.tracing import Recorder, self_check, symbols
from torch2trt._ir.sizes import evaluate


def with_rows(count):
    """Seven rows, of which `rows` keeps that many."""
    x = floats(7, 3).abs() + 0.1
    x[torch.randperm(7)[count:], 0] *= -1
    return x


def rows(x):
    return x[x[:, 0] > 0]


def test_the_first_few_of_any_number_of_rows():
    def forward(x):
        y = rows(x)
        most, least = torch.sym_min(y.shape[0], 4), torch.sym_max(y.shape[0], 4)
        heads = y[:5], y[:1], y[:6][:3], y[..., :5, :], y.flatten()[:4], x[x > 0][:5], (x > 0).nonzero()[:16]
        return heads, x[:most], x.new_ones(least), x * least

    assert_matches_eager(forward, with_rows(7), also=[[with_rows(count)] for count in range(7)])


def test_the_best_ten_of_three_boxes():
    ops = pytest.importorskip("torchvision").ops

    def forward(boxes, scores):
        labels = torch.zeros_like(scores).long()
        return boxes[ops.nms(boxes, scores, 0.5)[:10]], boxes[ops.batched_nms(boxes, scores, labels, 0.5)[:10]]

    apart = torch.arange(30)[:, None] * 10 + torch.tensor([0, 0, 5.0, 5])
    three = apart[:3].repeat(10, 1)
    assert len(forward(three, floats(30))[0]) == 3
    assert_matches_eager(forward, three, floats(30), also=[[apart, floats(30)]])


def test_min_and_max_of_a_dynamic_size_hold_throughout_its_range():
    def forward(x):
        return x[: torch.sym_min(x.shape[0], 5)], x * torch.sym_max(x.shape[0], 5)

    also = [[floats(length)] for length in (1, 4, 5, 6, 9)]
    assert_matches_eager(forward, floats(7), also=also, min_shapes=[(1,)], max_shapes=[(9,)])


def test_truncating_a_size_that_changes_sign_is_exact_or_refused():
    def forward(x):
        return x * torch.sym_int((x.shape[0] - 6) / 4)

    options = {"min_shapes": [(2,)], "max_shapes": [(12,)], "also": [[floats(length)] for length in range(2, 12)]}
    try:
        assert_matches_eager(forward, floats(12), **options)
    except torch2trt.UnsupportedOpError as error:
        assert_points_at(str(error), "torch.sym_int")


def test_pads_that_are_nothing_at_the_greatest_shape():
    def forward(x):
        return F.pad(x, (0, -x.shape[2] % 8, torch.sym_max(4 - x.shape[1], 0), 0), value=3.0)

    shapes = {"min_shapes": [(1, 1, 9)], "max_shapes": [(1, 8, 64)]}
    assert_matches_eager(forward, floats(1, 2, 30), also=[[floats(1, 8, 64)], [floats(1, 5, 9)]], **shapes)


def test_crops_that_take_everything_at_the_greatest_shape():
    def forward(x):
        height, width = x.shape
        padded = F.pad(x, (0, -width % 8, 0, -height % 8))
        canvas = torch.ones_like(padded)
        canvas[:height, :width] = x
        return padded[..., :height, :width], padded[None, :height, 1], canvas

    shapes = {"min_shapes": [(8, 8)], "max_shapes": [(32, 32)]}
    assert_matches_eager(forward, floats(16, 16), also=[[floats(9, 21)]], **shapes)


def test_slices_that_take_everything_at_the_greatest_count():
    def forward(x):
        return x[: rows(x).shape[0], :], rows(x)[:7, :2]

    assert_matches_eager(forward, with_rows(7), also=[[with_rows(0)], [with_rows(3)]])


@pytest.mark.parametrize("divide", [operator.truediv, operator.floordiv, operator.mod])
def test_dividing_by_a_size_of_zero_fails_the_call_as_in_eager(divide):
    shapes = {"min_shapes": [(2,)], "max_shapes": [(9,)]}
    converted = assert_matches_eager(lambda x: x * divide(20, x.shape[0] - 6), floats(8), also=[[floats(3)]], **shapes)
    with pytest.raises(ValueError, match="valid only where"):
        runner(converted)(on_device(floats(6)))


def test_dividing_by_a_count_of_zero_fails_the_call_as_in_eager():
    converted = assert_matches_eager(lambda x: x * (20 / rows(x).shape[0]), with_rows(3))
    with pytest.raises(ValueError, match="number of rows"):
        runner(converted)(on_device(with_rows(0)))


def test_a_count_that_torch_itself_reads_is_refused():
    assert_points_at(
        refusal(lambda x: torch.logspace(0, 1, rows(x).shape[0], device=x.device), with_rows(7)), "logspace"
    )


def test_a_count_that_torch_itself_compares_is_a_branch():
    assert_matches_eager(lambda x: x * rows(x).is_same_size(x), with_rows(7), also=[[with_rows(3)], [with_rows(0)]])


def test_what_torch_demands_of_a_count_is_checked_on_each_call():
    converted = assert_matches_eager(lambda x: rows(x).narrow(0, 0, 2), with_rows(7), also=[[with_rows(3)]])
    with pytest.raises(ValueError, match="number of rows"):
        runner(converted)(on_device(with_rows(1)))


def test_a_branch_inside_torch_fails_the_call_that_would_take_the_other(monkeypatch):
    self_check.check_torch()
    monkeypatch.setattr(torch, "sym_min", builtins.min)
    converted = assert_matches_eager(lambda x: rows(x)[:5], with_rows(7), verify=False)
    with pytest.raises(ValueError, match="number of rows"):
        runner(converted)(on_device(with_rows(2)))


def test_arithmetic_on_sizes_is_pythons():
    generator, traced = random.Random(0), symbols.Symbols(Location)
    axes = {name: traced.number(traced.new_axis(name, 1, 40, 40)) for name in "hw"}
    by_a_number = operator.floordiv, operator.mod, operator.mul, operator.sub
    of_two = operator.add, operator.sub, operator.mul, torch.sym_min, torch.sym_max

    def formula(depth):
        if not depth:
            return operator.itemgetter(generator.choice("hw"))
        left, right, number = formula(depth - 1), formula(generator.randrange(depth)), generator.randint(2, 9)
        op = generator.choice(by_a_number + of_two)
        return lambda given: op(left(given), number if op in by_a_number[:2] or number % 2 else right(given))

    for _ in range(60):
        compute = formula(3)
        with traced.faking():
            size = traced.size(compute(axes))
        for _ in range(20):
            lengths = {name: generator.randint(1, 40) for name in axes}
            assert evaluate(size, lengths) == compute(lengths), f"{size} at {lengths}"
    assert not traced.guards


@pytest.mark.parametrize(
    "compute",
    [
        lambda h, w: torch.sym_int(h * (224 / w)),
        lambda h, w: math.floor(h / w * 100),
        lambda h, w: math.floor((h + 3) / 7) + math.ceil((w - 3) / 10),
        lambda h, w: math.floor(h / 1.1) + math.floor((w + 1) * 0.7),
        lambda h, w: math.floor(h * 0.7 * 10) + math.floor(w * 0.1 + 0.2 - 0.3),
    ],
)
def test_float_arithmetic_on_sizes_rounds_as_pythons(compute):
    traced = symbols.Symbols(Location)
    axes = [traced.number(traced.new_axis(name, 1, 99, 99)) for name in "hw"]
    with traced.faking():
        size = traced.size(compute(*axes))
    grid, _ = traced.ranges.grid(size)
    assert evaluate(size, grid).tolist() == list(map(compute, grid["h"].tolist(), grid["w"].tolist()))
    assert not traced.guards


def test_a_length_from_float_arithmetic_is_eagers_throughout_its_range():
    def forward(x):
        return x[: math.floor((x.shape[0] + 3) / 7)], x.new_ones(math.floor(x.shape[0] * 0.7 * 10))

    also = [[floats(length)] for length in range(4, 41)]
    assert_matches_eager(forward, floats(9), also=also, min_shapes=[(4,)], max_shapes=[(40,)])


def test_a_row_with_nothing_to_attend_to_is_as_in_this_torch():
    def forward(x, mask):
        return F.scaled_dot_product_attention(x, x, x, mask)

    x, mask = floats(1, 2, 3, 8), torch.tensor([[True, False, True], [False] * 3, [True] * 3])
    converted = convert(forward, x, mask)
    assert_same(runner(converted)(*on_device([x, mask])), on_device(forward(x, mask)), 1e-4)


@pytest.mark.parametrize("version", ["2.5.0a0+872d972e41.nv24.08", "2.5.0", "2.5.1.post100", "2.5.0.dev20240801+cu124"])
def test_a_vendors_build_counts_as_its_release(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    assert "2.5" <= torch2trt.torch_version() < "2.6"


def test_a_fake_tensor_that_only_torch_holds_outlasts_much_garbage():
    traced = symbols.Symbols(Location)
    with traced.faking():
        holder = torch.empty(3)
        holder.grad = torch.empty(3)
        cycle = [holder.grad]
        cycle.append(cycle)
        del cycle
        assert [[] for _ in range(50_000)]
        assert holder.grad.fake_mode is traced.fake_mode
    assert gc.isenabled()


def one_storage(recorder, fake, value):
    recorder._values[id(fake)], recorder._storages[value] = (fake, value), 0


CHANGES = {
    "keep min, max": (torch, "sym_min", builtins.min),
    "show each question": (symbols._AnsweringShapeEnv, "evaluate_expr", ShapeEnv.evaluate_expr),
    "tell a view from a copy": (Recorder, "_track", one_storage),
}


@pytest.mark.parametrize("need", CHANGES)
def test_a_torch_that_behaves_otherwise_converts_nothing(monkeypatch, need):
    self_check.check_torch.cache_clear()
    monkeypatch.setattr(*CHANGES[need])
    assert f"torch {torch.__version__} does not {need}" in refusal(nn.ReLU(), floats(3))


def test_a_torchvision_that_hides_the_branches_of_its_nms_converts_only_other_models(monkeypatch):
    ops = pytest.importorskip("torchvision").ops
    monkeypatch.delattr(ops.boxes, "_batched_nms_vanilla")
    assert_matches_eager(nn.ReLU(), floats(3))
    assert "has no _batched_nms_vanilla" in refusal(lambda b, s: ops.nms(b, s, 0.5), floats(5, 4), floats(5))
