"""Masks, `nonzero` and NMS, whose results have a length that depends on values."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import (
    Net,
    assert_matches_eager,
    assert_points_at,
    assert_same,
    convert,
    floats,
    on_device,
    refusal,
    runner,
)
from torch2trt._rewrite.padded import along_rows
from torch2trt.converters.rewrites import plugin_nms

X = floats(7, 3)
SOME_ALL_NONE = {
    "also": [[X.abs()], [-X.abs()], [X.flip(0)], [torch.where(torch.arange(7)[:, None] == 4, 1.0, -X.abs())]]
}


def written(x):
    y, chosen = x.clone(), x > 0
    y[chosen] = x[chosen] * 2 + 1
    y[x[:, 0] > 0] += 10
    return y


def rows(x):
    return x[x[:, 0] > 0]


MODELS = {
    "rows": rows,
    "columns": lambda x: x.t()[:, x[:, 0] > 0],
    "elements": lambda x: (x[x > 0], x.masked_select(x[:1] > 0), x.nonzero(), torch.where(x > 0)),
    "a mask and an index": lambda x: x[x[:, 0] > 0, 1],
    "row by row": lambda x: [
        f(rows(x)) for f in (torch.exp, lambda y: y.softmax(1), lambda y: tuple(y.max(1)), torch.flatten)
    ],
    "one mask twice": lambda x: (lambda keep: x[keep] * x.sum(1)[keep][:, None])(x[:, 0] > 0),
    "a mask of a selection": lambda x: (lambda y: y[y[:, 1] < 1])(rows(x)),
    "the first few": lambda x: (rows(x)[:2], rows(x)[:, :2], rows(x)[:100]),
    "joined": lambda x: torch.cat([rows(x), x[:2], rows(-x), rows(x * x)]),
    "reduced": lambda x: (
        rows(x).sum(0),
        rows(x).mean(),
        (rows(x) > 1).any(),
        (rows(x) > -1).all(0),
        rows(x).cumsum(0),
    ),
    "sorted": lambda x: (lambda y: (y[y[:, 1].argsort(descending=True)], y.sort(0).values))(rows(x)),
    "the best": lambda x: (lambda y: tuple(y.topk(torch.sym_min(3, y.shape[0]))))(rows(x)[:, 0]),
    "made to its length": lambda x: (lambda y: (torch.arange(y.shape[0]), y.new_ones(y.shape[0], 2), y / y.shape[0]))(
        rows(x)
    ),
    "pairs": lambda x: (lambda y: (y[:, None, 0] - rows(-x)[None, :, 1], y.t() @ y))(rows(x)),
    "written": written,
    "a mask that keeps out a division by 0": lambda x: (lambda n: 100 // n[n != 0])((x * 9).long().clamp(min=0)),
    "written at pairs": lambda x: x.index_put(((x[:, 0] > 0).nonzero(), (x[0] > 0).nonzero().t()), x.new_full((), 9)),
}


def assigned(x, key, value):
    y = x.clone()
    y[key] = value
    return y


def split_again(x, y, z):
    return torch.cat([y, x[:2], z]).exp().split([len(y), 2, len(z)])


def places(x):
    return (x[:, 0] > 0).nonzero()[:, 0]


# Each takes a tensor, some of its rows, and the others.
MOVES = {
    "split": lambda x, y, z: (split_again(x, y, z), x.t().split([len(y), 7 - len(y)], 1)),
    "sliced": lambda x, y, z: (y[1:], y[:-1], y[-2:], y[::2], y[1:4:2], y[-9:-1], y[5:2], y.t()[:, 2:].flatten()),
    "neighbours": lambda x, y, z: (y[1:] - y[:-1], y[::2].t().reshape(-1)),
    "sliced by a count": lambda x, y, z: (x[len(y) :], x[: len(y) - 1], y[len(z) :], y[: len(z)], x[-len(y) :]),
    "assigned": lambda x, y, z: (
        assigned(x, slice(len(y)), y),
        assigned(x, slice(len(z), None), 5),
        assigned(y, slice(1, None, 2), 9),
        assigned(y, (slice(None), slice(2)), y[:, 1:]),
    ),
    "one row": lambda x, y, z: (torch.cat([x, x]).select(0, len(y)), assigned(torch.cat([y, x]), -2, x[0])),
    "padded": lambda x, y, z: (
        F.pad(y, (0, 0, 0, 9 - len(y))),
        F.pad(y, (1, 0, 2, 1), value=3),
        F.pad(y[:4].long(), (0, 0, 4 - len(y[:4]), 0), value=-1),
        torch.cat([y, y.new_zeros(7 - len(y), 3)]),
    ),
    "flipped and repeated": lambda x, y, z: (y.flip(0), y.flip(0, 1), y.repeat(2, 2), x[0].repeat(len(y), 1)),
    "viewed": lambda x, y, z: (
        y.t().flatten(),
        y.reshape(3, len(y)),
        (y[:, None] - z).flatten(0, 1),
        torch.cat([y, y]).view(2, len(y), 3),
    ),
    "weighed": lambda x, y, z: (y.softmax(0), y.log_softmax(0), y.norm(dim=0), (y @ y.t()).triu(1)),
    "with the rows left alone": lambda x, y, z: (
        assigned(y, (slice(None), [0, 2]), y[:, 1:]),
        y.roll(1, 1) - y.logsumexp(1, keepdim=True),
        torch.cdist(y, z),
        F.grid_sample(x[None, None], y[None, None, :, :2] / 2, align_corners=False),
        F.interpolate(torch.cat([x[:1], y])[None], 5, mode="linear"),
    ),
    "scattered": lambda x, y, z: (
        x.index_add(0, places(x) // 2, y),
        x.index_copy(0, 6 - places(x), y),
        x.index_fill(0, places(x) - 7, 4),
        x.scatter(0, places(x)[:, None].expand(-1, 3), y * 2),
        y.scatter_add(1, (y > 1).long(), y),
    ),
}
MODELS.update({name: lambda x, move=move: move(x, rows(x), rows(-x)) for name, move in MOVES.items()})


@pytest.mark.parametrize("name", MODELS)
def test_matches_eager_for_any_count(name):
    assert_matches_eager(MODELS[name], X, **SOME_ALL_NONE)


def test_layers_take_the_rows_as_a_batch():
    model = Net(lambda x, linear: linear(rows(x)).relu(), linear=nn.Linear(3, 5))
    assert_matches_eager(model, X, also=[[floats(1, 3)], [floats(9, 3)], [-X.abs()]], max_batch_size=9)


def test_images_and_sequences_take_the_rows_as_a_batch():
    def forward(x):
        y = x[x[:, 0, 0, 0] > 0]
        return [
            F.pixel_unshuffle(F.pixel_shuffle(y, 2), 3),
            F.adaptive_max_pool2d(F.pad(y, (1, 1, 1, 1), "reflect"), 2),
            F.max_pool3d(y[:, None], 2) - F.avg_pool3d(y[:, None], 2),
            F.affine_grid(y[:, 0, :2], [len(y), 1, 2, 2], align_corners=True),
            F.scaled_dot_product_attention(y, y, y),
        ]

    x = floats(5, 4, 3, 3)
    assert_matches_eager(forward, x, also=[[x.abs()]])


def test_a_constant_mask_has_a_fixed_count():
    converted = assert_matches_eager(Net(lambda x, mask: (x[mask], x[mask.nonzero()[0]]), mask=X[:, 0] > 0), X)
    assert converted.network.num_outputs == 2


@pytest.mark.parametrize("model", [lambda x: rows(x).max(), lambda x: rows(x)[-1], lambda x: rows(x).topk(2, 0).values])
def test_what_fails_in_eager_for_no_rows_fails_the_call(model):
    converted = assert_matches_eager(model, X.abs(), also=[[X]])
    with pytest.raises((ValueError, IndexError), match=r"test_counts\.py line"):
        runner(converted)(on_device(-X.abs()))


def test_a_squeeze_that_would_drop_the_rows_fails_the_call():
    converted = assert_matches_eager(
        lambda x: (x > 0).nonzero().squeeze(), torch.tensor([1.0, -1, 1]), also=[[-torch.ones(3)]]
    )
    with pytest.raises(ValueError, match="!= 1"):
        runner(converted)(on_device(torch.tensor([1.0, -1, -1])))


def test_a_squeeze_keeps_rows_that_have_room_for_one():
    assert_matches_eager(lambda x: (x[:1, 0] > 9).nonzero().squeeze(), X)


def test_a_loop_over_a_count_is_refused():
    message = refusal(lambda x: sum((x for _ in range(rows(x).shape[0])), x), X)
    assert "depends on a tensor's values" in message
    assert_points_at(message, "range(")


@pytest.mark.parametrize(
    "model",
    [lambda x: rows(x).var(0), lambda x: rows(x).roll(1, 0), lambda x: F.avg_pool1d(rows(x * x).t(), 1)],
)
def test_an_op_that_would_read_the_padding_is_refused(model):
    assert_points_at(refusal(model, X), "rows(x)")


def test_a_loop_over_the_rows_is_refused():
    message = refusal(lambda x: torch.stack([row * 2 for row in rows(x * x)]), X)
    assert "docs/guide/detection.md" in message
    assert_points_at(message, "for row in")


def boxes(count):
    corners = torch.rand(count, 2) * 40
    return torch.cat([corners, corners + 5 + torch.rand(count, 2) * 20], 1)


@pytest.fixture
def ops():
    return pytest.importorskip("torchvision").ops


def test_nms(ops):
    count = 120
    chain = torch.arange(count)[:, None] * torch.tensor([1.0, 0, 1, 0]) + torch.tensor([0, 0, 4.0, 4])
    at_the_threshold = torch.tensor(
        [[0, 0, 10.0, 10], [0, 0, 10, 5], [0, 0, 10, 3], [3, 3, 3, 3], [9, 9, 1, 1]]
    ).repeat(24, 1)
    falling = -torch.arange(count).float()
    also = [[chain, falling], [at_the_threshold, falling], [boxes(1), floats(1)]]
    shapes = {"min_shapes": [(1, 4), (1,)], "max_shapes": [(count, 4), (count,)]}
    model = lambda b, s: [ops.nms(b, s, threshold) for threshold in (0.5, 0.0)]  # noqa: E731
    assert_matches_eager(model, boxes(count), floats(count), also=also, **shapes)


@pytest.mark.parametrize("fp16_mode", [False, True])
def test_a_detectors_last_steps(ops, fp16_mode):
    def forward(boxes, logits):
        scores, labels = logits.max(1)
        keep = scores > 1
        boxes, scores, labels = boxes[keep], scores[keep], labels[keep]
        best = ops.batched_nms(boxes, scores, labels, 0.4)[:20]
        return {"boxes": boxes[best], "scores": scores[best], "labels": labels[best]}

    also = [[boxes(90), floats(90, 4) + shift] for shift in (-0.9, -5)]
    converted = assert_matches_eager(forward, boxes(90), floats(90, 4), also=also, fp16_mode=fp16_mode)
    outputs = map(converted.network.get_output, range(converted.network.num_outputs))
    shapes = {y.name: tuple(y.shape) for y in outputs}
    assert [shapes[name] for name in ("output_0", "output_1", "output_lengths")] == [(20, 4), (20,), (1,)]


@pytest.mark.parametrize("rows", ["fixed", "dynamic", "masked"])
def test_beyond_torchvisions_number_each_class_is_taken_alone(ops, rows, monkeypatch):
    """Shifted apart, boxes with negative corners meet those of other classes."""

    def forward(boxes, scores, labels):
        keep = scores > 0 if rows == "masked" else slice(None)
        return ops.batched_nms(boxes[keep], scores[keep], labels[keep], 0.5)

    def inputs(count, real):
        steps = torch.arange(count)
        corners = torch.tensor([-10.0, -10, 0, 0]) - (steps % 2)[:, None]
        return on_device([corners, real - 0.5 - steps, steps % 2])

    monkeypatch.setattr(plugin_nms, "_most_shifted", lambda: 5)
    shapes = {"min_shapes": [(1, 4), (1,), (1,)]} if rows == "dynamic" else {}
    run = runner(convert(forward, *inputs(8, 8), verify=False, **shapes))
    for real in [8] if rows == "fixed" else [5, 6]:
        assert run(*inputs(real if rows == "dynamic" else 8, real)).tolist() == ([0, 1] if real > 5 else [0])


def test_too_many_boxes_are_refused(ops):
    assert "topk first" in refusal(lambda b, s: ops.nms(b, s, 0.5), boxes(9000), floats(9000))
    assert "threshold is negative" in refusal(lambda b, s: ops.nms(b, s, -0.5), boxes(9), floats(9))


def test_more_boxes_than_there_is_room_for_fail_the_call(ops, monkeypatch):
    monkeypatch.setattr(along_rows, "MOST_BOXES", 4)

    def forward(boxes, scores):
        keep = scores < 0
        return ops.nms(boxes[keep], scores[keep], 0.5)

    converted = assert_matches_eager(forward, boxes(9), torch.arange(9.0) - 4)
    with pytest.raises(ValueError, match="NMS was given more than 4 boxes"):
        runner(converted)(*on_device([boxes(9), torch.arange(9.0) - 5]))


@pytest.mark.parametrize(("ratio", "aligned"), [(2, False), (-1, True), (-1, False), (1, True)])
def test_roi_align(ops, ratio, aligned):
    def forward(x, regions):
        return ops.roi_align(x, regions, (3, 4), 0.25, ratio, aligned), ops.roi_align(
            x, regions[regions[:, 1] > 9], 2, 0.25
        )

    regions = torch.cat([torch.arange(9)[:, None] % 2, boxes(9) - 8], 1)
    converted = runner(convert(forward, floats(2, 3, 12, 13), regions.flip(0)))
    arguments = on_device([floats(2, 3, 12, 13), regions])
    assert_same(converted(*arguments), forward(*arguments), 1e-5)
