"""Python's own functions and slices, on dynamic sizes and on counts."""

import collections
import contextlib
import math
import operator
import queue
import textwrap
import threading
from math import sqrt
from numbers import Integral

import numpy
import pytest
import torch
import torch.nn.functional as F

import torch2trt
from support import Net, as_module, assert_matches_eager, assert_points_at, floats, on_device, refusal

FROM_3_TO_9 = {"min_shapes": [(2, 3)], "max_shapes": [(2, 9)], "also": [[floats(2, n)] for n in range(3, 10)]}


def written(x):
    y = x.clone()
    y[:, :5] = 0
    y[:, -4:] += x[:, :4]
    y[:, 4:8:2] *= 3
    return y


def at_sizes(x):
    n, y, kept = x.shape[1], x.clone(), torch.cat([x[x > 0], x[0]])
    y[:, n - 1], y[0][n // 2] = x[:, 0], 5
    cube = x[:, :, None] * x[0]
    picked = x[..., n // 2], x[0][int(n * 0.7)], x[None, :, 1 - n], cube[[1, 0], n - 2, ..., n // 3]
    return y, picked, kept[len(kept) // 2]


SLICES = {
    "heads": lambda x: (x[:, :5], x[0][:5], x[:, 1:5], x[:, :8:3], x[:, :-4], x[:, :7][:, :4]),
    "tails": lambda x: (x[:, -5:], x[:, 5:], x[:, 4:6], x[:, -7:-2], x[:, -6:5], x[:, 4::2]),
    "ends from sizes": lambda x: (
        x[:, : 2 * x.shape[1] - 6],
        x[0, :1].expand(6)[: x.shape[1]],
        x[:, : -x.shape[1] // 2],
    ),
    "stops that change sign": lambda x: (x[:, : (6 - x.shape[1]) // 2 : 2], x[:, 1 : -(x.shape[1] % 4)] * 2),
    "used": lambda x: (x[:, :5].softmax(1) @ x[:, -5:].t(), x[:, :5].flatten(), torch.cat([x[:, 5:], x[:, :5]], 1)),
    "written": written,
    "sizes as indices": at_sizes,
}


@pytest.mark.parametrize("name", SLICES)
def test_a_slice_clamps_inside_the_range(name):
    assert_matches_eager(SLICES[name], floats(2, 6), **FROM_3_TO_9)


def test_a_slice_to_another_inputs_length_clamps():
    shapes = {"min_shapes": [(2,), (4,)], "max_shapes": [(9,), (7,)]}
    also = [[floats(a), floats(b)] for a in (2, 5, 9) for b in (4, 7)]
    assert_matches_eager(lambda a, b: a[: b.shape[0]] + b[: a.shape[0]], floats(5), floats(5), also=also, **shapes)


def test_code_that_is_compiled_on_each_call_does_not_restart_the_trace_for_ever():
    calls = [0]

    def forward(x):
        calls[0] += 1  # which starts the search for state too
        sizes = collections.namedtuple("Sizes", "kept")(min(x.shape[1], 5))
        return x[:, : sizes.kept] * eval("2")

    assert_matches_eager(forward, floats(2, 6), **FROM_3_TO_9)


def rows(x):
    return x[x[:, 0] > 0]


def test_min_max_and_len_of_counts():
    def forward(x):
        y = rows(x)[:, 1]
        return tuple(y.topk(min(3, len(y)))), x * max(len(y), 2, len(rows(-x))), y / float(max([1, y.size(0)]))

    x = floats(7, 3).abs() + 0.1
    signs = [torch.where(torch.arange(7)[:, None] < count, 1, -1) for count in range(8)]
    assert_matches_eager(forward, x, also=[[x * sign] for sign in signs])


NUMBERS = {
    "extremes": lambda n: (min(n, 5), max(n, 5), min([7, n, 12 - n]), max(m for m in (n, 6)), min((), default=n)),
    "extremes of floats": lambda n: (min(n / 4, 1.5), max(0.7, 5 / n), int(min(n * 0.7, 4.5)), min(math.inf, n)),
    "the type of the winner": lambda n: (min(n, 9.0), max(3, float(n) - 6), max(n, 3.0), min(n, 2, key=operator.neg)),
    "int": lambda n: (int(n), int(n * 0.7 * 10), int((n - 6) / 2), int(n / 100), int("11", 2), *map(int, [n / 2])),
    "round": lambda n: (round(n / 2), round((n - 6) / 2), round(n), round(n, 1), round(2.5), round(n / 2, None)),
    "abs": lambda n: (abs(n - 6), abs(2 - n), abs(n / 2 - 3), abs(-1)),
    "float": lambda n: (float(n), float(n) / 2, int(float(n / 3) * 3), float("1.5")),
    "math": lambda n: (math.ceil(n / 4), math.floor(n), math.trunc(-n / 2), math.prod([n, 2]), math.pow(n, 2)),
    "roots": lambda n: (1 / math.sqrt(n), int(sqrt(n)), int(n**0.5), round(math.sqrt(n * 10))),
    "further whole numbers": lambda n: (
        math.isqrt(n),
        math.isqrt(16),
        *divmod(n, 4),
        *divmod(-20, n),
        math.fabs(5 - n),
    ),
    "logarithms": lambda n: (math.log(n), math.log2(n), math.ceil(math.log2(n)), int(math.log(n, 3))),
    "types": lambda n: (isinstance(int(n), int), isinstance(float(n), (int, str)), isinstance(len([n]), Integral)),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_numbers_are_pythons_in_value_and_type(name):
    def forward(x):
        return [x.new_ones(1, dtype=torch.int32) * number for number in NUMBERS[name](x.shape[1])]

    assert_matches_eager(forward, floats(2, 6), **FROM_3_TO_9)


OF_ROWS = {
    "a rounded size": lambda y, n: (y - round(n / 2), y * math.ceil(n / 4), y / math.sqrt(n), y * (1 + n**-0.5)),
    "a rounded count": lambda y, n: (y * round(len(y) / 2), y * math.sqrt(len(y)), y[: math.ceil(len(y) / 3)]),
    "a share of the rows": lambda y, n: (y.topk(int(len(y) * 0.7)).values, y[int(len(y) * 0.7) :]),
}


@pytest.mark.parametrize("name", OF_ROWS)
def test_roundings_and_roots_beside_rows_from_a_mask(name):
    also = [[floats(2, n) + shift] for n in (3, 5, 9) for shift in (-3, 0, 3)]
    assert_matches_eager(lambda x: OF_ROWS[name](x[x > 0], x.shape[1]), floats(2, 6), **{**FROM_3_TO_9, "also": also})


def test_linspace_of_sizes():
    def forward(x):
        n, place = x.shape[1], {"device": x.device}
        spans = (-1, 1, n), (0, n - 1, n), (0.5, n / 2, n), (3, 7, n - 2), (0, 1, len(x[x > 0]))
        return [torch.linspace(*span, **place) for span in spans], torch.linspace(end=n, start=1, steps=n, **place)

    assert_matches_eager(forward, floats(2, 6), **FROM_3_TO_9)


@pytest.mark.skipif(torch.__version__ < "2.5", reason="older torch may reject the window before capture sees it")
def test_a_pooling_window_that_is_a_whole_axis():
    def forward(x):
        height, width = x.shape[2:]
        return (
            F.avg_pool2d(x, x.shape[2:]),
            F.avg_pool2d(x, (height, 3), (1, 2), (0, 1), False, False),
            F.max_pool2d(x, kernel_size=(2, width)),
            F.max_pool1d(x[0], width),
            F.lp_pool2d(x, 2, (height, width)),
        )

    shapes = {"min_shapes": [(1, 2, 2, 3)], "max_shapes": [(1, 2, 6, 7)]}
    assert_matches_eager(forward, floats(1, 2, 4, 4), also=[[floats(1, 2, 2, 7)], [floats(1, 2, 5, 3)]], **shapes)


def test_a_comparison_as_a_flag():
    assert_matches_eager(lambda x: x.sum(0, keepdim=x.shape[1] > 2), floats(2, 6), **FROM_3_TO_9)


def attended(x, keys):
    return F.scaled_dot_product_attention(x, keys, keys, is_causal=x.shape[1] > 1)


FROM_ONE_TOKEN = {"min_shapes": [(2, 1, 4)], "max_shapes": [(2, 6, 4)]}


def test_attention_that_is_not_causal_for_one_token():
    also = [[floats(2, n, 4)] for n in (1, 2, 6)]
    assert_matches_eager(lambda x: attended(x, x), floats(2, 3, 4), also=also, **FROM_ONE_TOKEN)


def test_one_token_that_attends_to_more_keys_is_another_path():
    message = refusal(lambda x: attended(x, torch.cat([x, -x], 1)), floats(2, 3, 4), **FROM_ONE_TOKEN)
    assert_points_at(message, "is_causal=x.shape[1] > 1")


def test_a_branch_on_a_remainder_is_not_blamed_on_a_loop():
    message = refusal(lambda x: x if x.shape[1] % 2 else -x, floats(2, 6), min_shapes=[(2, 3)], max_shapes=[(2, 9)])
    assert "remove the branch" in message and "loop" not in message


def test_a_loop_by_the_number_of_rows_points_to_the_guide():
    message = refusal(lambda x: sum((x[i] for i in range(len(rows(x)))), x[0]), floats(4, 2))
    assert "docs/guide/detection.md" in message


def test_nms_of_some_boxes_never_finds_nothing():
    """Eager could not be made to take that side, as a model that keeps something must."""
    nms, calls = pytest.importorskip("torchvision").ops.nms, [0]

    def forward(x):
        calls[0] += 1
        if not len(found := rows(x)):
            return found
        kept = found[nms(torch.cat([found, found + 1], 1), found[:, 1], 0.1)[:3]]
        return kept.new_zeros(0, 2) if not len(kept) else kept * 2

    assert_matches_eager(forward, floats(6, 2), also=[[floats(6, 2) + shift] for shift in (-3, 3)])


def test_lengths_from_two_axes():
    def forward(x):
        side = min(x.shape)
        return x[:side, :side] / len(x[:side]), x.new_ones(int(x.shape[0] * 0.5), round(x.shape[1] / 2))

    also = [[floats(h, w)] for h in (2, 5, 8) for w in (2, 3, 8)]
    assert_matches_eager(forward, floats(4, 4), also=also, min_shapes=[(2, 2)], max_shapes=[(8, 8)])


REFUSED = {
    "min(x.shape[1], 5.5)": lambda x: x * min(x.shape[1], 5.5),
    "round(x.shape[1], -1)": lambda x: x * round(x.shape[1], -1),
    "round(x.shape[1] / 7, 1)": lambda x: x * round(x.shape[1] / 7, 1),
    "range(len(x[0]))": lambda x: sum(x[:, index] for index in range(len(x[0]))),
    "x.shape[1] - 5 :": lambda x: x[:, x.shape[1] - 5 :],
    "math.sin": lambda x: x * math.sin(x.shape[1]),
}


@pytest.mark.parametrize("source", REFUSED)
def test_what_cannot_be_followed_is_refused_at_its_line(source):
    assert_points_at(refusal(REFUSED[source], floats(2, 6), min_shapes=[(2, 3)], max_shapes=[(2, 9)]), source)


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "nearest"},
        {"mode": "bicubic"},
        {"mode": "bilinear", "antialias": True},
        {"mode": "bilinear", "align_corners": True},
        {"mode": "bilinear", "recompute_scale_factor": True},
    ],
    ids=str,
)
def test_a_size_as_a_scale_factor(options):
    def forward(x, table):
        return F.interpolate(table, scale_factor=[(x.shape[1] + 0.1) / 11, x.shape[1] / 5], **options)

    assert_matches_eager(Net(forward, table=floats(1, 2, 11, 70)), floats(2, 6), tolerance=1e-4, **FROM_3_TO_9)


def library(source, **more):
    """The namespace of an installed module that uses no torch."""
    namespace = {"__name__": "library", "__file__": "/site-packages/library.py", **more}
    exec(compile(textwrap.dedent(source), namespace["__file__"], "exec"), namespace)
    return namespace


def test_builtins_that_are_shadowed_or_not_called_stay_as_they_are():
    source = """
        def max(a, b):
            return a + b

        def scale(n, round=lambda n: 2 * n):
            class Index(int):
                pass

            assert type(3) is int and {int: 1}[type(Index(3) + 1)] and int.from_bytes(b"a", "big") == 97
            assert numpy.zeros(1, float).dtype == float and (int is not float and str or repr)(1) == "1"
            return max(n, 4) + round(n) + min(*[int(n if k else n / 2) for k in range(2)], 3)
    """
    scale = library(source, numpy=numpy)["scale"]
    assert_matches_eager(lambda x: x * scale(x.shape[1]), floats(2, 6), **FROM_3_TO_9)


@pytest.mark.parametrize("ending", [None, RuntimeError, KeyboardInterrupt])
def test_other_threads_never_notice_and_the_code_is_put_back(ending):
    namespace = library("def clipped(n):\n    return int(min(n, 5)), lambda: len(n)")
    clipped, names = namespace["clipped"], dict(namespace)
    code, inner, meanwhile = clipped.__code__, clipped(1)[1].__code__, queue.SimpleQueue()

    def forward(x):
        length = clipped(x.shape[1])[0]
        if hasattr(length, "node"):  # in the trace
            thread = threading.Thread(target=lambda: meanwhile.put((clipped(2.5), dict(namespace))))
            thread.start()
            thread.join()
            if ending:
                raise ending
        return x * length

    expected = KeyboardInterrupt if ending is KeyboardInterrupt else torch2trt.ConversionError
    with pytest.raises(expected) if ending else contextlib.nullcontext():
        assert_matches_eager(forward, floats(2, 6), **FROM_3_TO_9)
    (number, closure), seen = meanwhile.get_nowait()
    assert (number, type(number)) == (2, int)
    assert seen == names == namespace
    assert clipped.__code__ is code
    assert closure.__code__ is inner


def test_a_librarys_detector_converts_unedited():
    detection = pytest.importorskip("torchvision.models.detection")
    backbone = torch.nn.Conv2d(3, 32, 8, stride=8, bias=False)
    backbone.out_channels = 32
    anchors = detection.anchor_utils.AnchorGenerator(((8,),), ((1.0,),))
    head = detection.retinanet.RetinaNetHead(32, 1, 2)
    head.classification_head.conv = torch.nn.Identity()
    torch.nn.init.normal_(head.classification_head.cls_logits.weight, std=0.1)
    options = {"image_mean": [0] * 3, "image_std": [1] * 3, "topk_candidates": 12, "detections_per_img": 10}
    model = as_module(detection.RetinaNet(backbone, 2, 32, 32, anchor_generator=anchors, head=head, **options).eval())
    x = floats(1, 3, 32, 32)
    images = [x * scale for scale in (0, 1.5, 4)]
    none, few, many = (len(model(on_device(image))[0]["boxes"]) for image in images)
    assert none == 0 < few < many == 10
    assert_matches_eager(model, x, also=[[image] for image in images], tolerance=1e-4)


IN_TENSORS = {
    "at one size": lambda x: x * (torch.tensor(x.size(1), device=x.device) == 7),
    "a shape": lambda x: torch.as_tensor(x.shape, device=x.device),
    "among floats": lambda x: torch.tensor([[len(x[0]), 0.5], [x.shape[1] / 4, 1]], device=x.device),
    "like the input": lambda x: x.new_tensor([x.shape[1], 3]),
    "with a dtype": lambda x: torch.tensor([x.shape[1] // 2], dtype=torch.float32, device=x.device),
}


@pytest.mark.parametrize("name", IN_TENSORS)
def test_a_size_in_a_tensor_is_followed(name):
    assert_matches_eager(IN_TENSORS[name], floats(2, 5), **FROM_3_TO_9)


@pytest.mark.parametrize("make", [torch.Tensor, torch.asarray])
def test_a_size_that_torch_reads_as_a_plain_number_is_refused_though_the_replays_agree(make):
    def forward(x):
        return x * (make([x.shape[1]]) == 7).to(x.device)

    assert_points_at(refusal(forward, floats(2, 5), min_shapes=[(2, 3)], max_shapes=[(2, 9)]), "make([x.shape[1]])")
