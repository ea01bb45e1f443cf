"""Indices that a model computes or is given: eager fails on one that is out of range, and so does the engine."""

import pytest
import torch
import torch.nn.functional as F

import torch2trt
from support import (
    HAS_GPU,
    Net,
    as_module,
    assert_points_at,
    assert_same,
    convert,
    floats,
    layer_types,
    on_device,
    refusal,
    runner,
)
from torch2trt._capture.isolation import indices
from torch2trt.trt_module import engine_of

USES = {
    "gather": lambda x, index: x.gather(0, index),
    "index_select": lambda x, index: x.index_select(0, index),
    "x[index]": lambda x, index: x[index],
    "one_hot": lambda x, index: F.one_hot(index, 4),
    "max_unpool1d": lambda x, index: F.max_unpool1d(x[None, :2], index[None], 2),
}


@pytest.mark.parametrize("use", USES)
def test_an_index_out_of_range_raises_and_names_its_line(use):
    x, valid = on_device([floats(4), torch.tensor([3, 0])])
    converted = runner(convert(USES[use], x, valid))
    for wrong in (4, -5 if use == "x[index]" else -1):
        with pytest.raises(IndexError) as caught:
            converted(x, on_device(torch.tensor([0, wrong])))
        assert_points_at(str(caught.value), use)
    assert torch.equal(converted(x, valid), USES[use](x, valid))


def test_a_constant_index_is_checked_where_a_dynamic_axis_may_be_too_short():
    def forward(x):
        return torch.arange(x.shape[0] % 5 + 1, device=x.device)[[2]]

    converted = runner(convert(forward, floats(4), min_shapes=[(3,)], max_shapes=[(8,)]))
    with pytest.raises(IndexError):
        converted(on_device(floats(5)))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Indices are checked before a kernel gets them, as on a GPU. Gives the shapes of those ops' operands."""
    monkeypatch.setattr(indices, "_is_unchecked", lambda _: True)
    checked, stand_in = [], indices._stand_in
    monkeypatch.setattr(indices, "_stand_in", lambda x: checked.append(x.shape) or stand_in(x))
    return checked


def with_positions(x, table):
    return (x + table(torch.arange(x.shape[1], device=x.device))).sum(1)


def test_a_range_may_reach_past_a_table_of_positions(as_on_a_gpu):
    model = as_module(Net(with_positions, table=torch.nn.Embedding(300, 2)))
    shapes = {"min_shapes": [(1, 2, 2)], "max_shapes": [(3, 999, 2)]}
    run = runner(convert(model, floats(2, 4, 2), **shapes))
    assert (999,) in as_on_a_gpu and (300,) in as_on_a_gpu  # the longest that runs is tried for overflow
    x = on_device(floats(3, 300, 2))
    assert_same(run(x), model(x), 1e-4)
    with pytest.raises(IndexError) as caught:
        run(on_device(floats(1, 301, 2)))
    assert_points_at(str(caught.value), "x + table(")


def test_a_range_that_eager_must_run_past_its_table_is_refused(as_on_a_gpu):
    model = Net(with_positions, table=torch.nn.Embedding(8, 2))
    with pytest.raises(torch2trt.ConversionError, match="fails in eager PyTorch on opt_shapes") as caught:
        convert(model, floats(1, 4, 2), min_shapes=[(1, 2, 2)], opt_shapes=[(1, 9, 2)], max_shapes=[(1, 9, 2)])
    assert_points_at(str(caught.value), "x + table(")
    assert (9,) in as_on_a_gpu


def test_the_samples_indices_need_not_fit_the_least_shapes():
    x, index = on_device([floats(6), torch.tensor([5, 4])])
    run = runner(convert(USES["x[index]"], x, index, min_shapes=[(2,), (2,)], max_shapes=[(8,), (2,)]))
    assert torch.equal(run(x, index), x[index])
    with pytest.raises(IndexError):
        run(x[:5], index)


@pytest.mark.skipif(HAS_GPU, reason="this looks only at the network")
@pytest.mark.parametrize(
    "shapes", [{}, {"min_shapes": [(1, 2, 4, 4)], "max_shapes": [(2, 2, 400, 400)]}], ids=["fixed", "dynamic"]
)
def test_a_selections_own_indices_need_no_check(shapes, without_int64):
    def forward(x):
        flat, width = x.flatten(2), x.shape[3]
        index = flat.topk(3).indices
        values, places = F.max_pool2d(x, 2, return_indices=True)
        return (
            flat.gather(2, index),
            x[:, :, :, 0].gather(2, index // width),
            x[:, :, 0].gather(2, index % width),
            F.one_hot(x.argmax(1), 2),
            F.max_unpool2d(values, places, 2, output_size=x.shape[2:]),
        )

    assert convert(forward, floats(1, 2, 6, 8), **shapes).network.num_outputs == 5


def looked_up(offset, places):
    """As BERT finds its positions and token types: from a buffer that is cut to the input's length."""

    def forward(x, table):
        own = torch.tensor(places, device=x.device)[: len(x)]
        kinds = torch.tensor([0, 1] * 4, device=x.device).gather(0, torch.arange(len(x), device=x.device) + 2)
        return x + table(own + offset) + table(kinds)

    return as_module(Net(forward, table=torch.nn.Embedding(8, 2)))


@pytest.mark.parametrize(
    ("offset", "last", "checks"),
    [(0, 7, 0), (2, 5, 0), (0, 8, 1), (3, 5, 1), (0, -1, 1), (-1, 0, 1), (0, 2**31 - 1, 1)],
)
def test_indices_from_a_constant_are_checked_only_if_one_may_be_out_of_range(offset, last, checks):
    model = looked_up(offset, [1, 2, 3, 4, 1, last])
    converted = convert(model, floats(3, 2), min_shapes=[(1, 2)], max_shapes=[(6, 2)])
    assert len(engine_of(converted).signature.index_sites) == checks
    x = on_device(floats(6, 2))
    assert_same(runner(converted)(x[: 6 - checks]), model(x[: 6 - checks]), 1e-6)
    if checks:
        with pytest.raises(IndexError, match="out of range"):
            runner(converted)(x)


def test_one_hot_needs_its_number_of_classes():
    assert_points_at(refusal(lambda x: F.one_hot(x.argmax(1)), floats(3, 4)), "F.one_hot")


def test_topk_keeps_its_field_names():
    x = on_device(floats(2, 5))
    best = torch2trt.reference(convert(lambda x: x.topk(2), x))(x)
    assert torch.equal(best.values, x.topk(2).values)
    assert torch.equal(best.indices, x.topk(2).indices)


def test_a_very_large_argmax_is_reduced_and_not_scanned():
    def is_reduced(largest):
        converted = convert(lambda x: x.argmax(1), floats(1, 3, 4), min_shapes=[(1, 3, 1)], max_shapes=[largest])
        return "REDUCE" in layer_types(converted)

    assert not is_reduced((1, 3, 2**10))
    assert is_reduced((1, 3, 2**23))
