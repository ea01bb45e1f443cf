"""TensorRT's half kernels add in half, so the products in which that matters are widened to float32."""

import copy
from collections import OrderedDict
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch2trt
from cases import HALF_TOLERANCE
from support import HAS_GPU, Net, as_module, assert_matches_eager, convert, needs_half, on_device, runner
from support.adding_in_half import adding_in_half, product_in_half
from torch2trt import _trt, trt
from torch2trt._build import building
from torch2trt._driver import precautions
from torch2trt._driver.opening import opened
from torch2trt._ir.options import Options
from torch2trt._numerics import simulation, widening
from torch2trt._numerics.full_float32 import full_float32
from torch2trt._rewrite.fold import folded

WIDENING = {"fp16_mode": True, "widen_sums": True}


def captured(model, *inputs):
    with opened(as_module(model), on_device(list(inputs)), Options(), builds=False) as request:
        return request.captured


def widened(model, *inputs, kept=()):
    capture = captured(model, *inputs)
    return [
        location.submodule
        for location in widening.products_to_widen(replace(capture, graph=folded(capture.graph)), True, kept)
    ]


def precisions(converted, *kinds):
    layers = map(converted.network.get_layer, range(converted.network.num_layers))
    names = {trt.float16: "half", trt.float32: "float32"}
    return [names[layer.get_output(0).dtype] for layer in layers if _trt.layer_type(layer) in kinds]


def short_then_long():
    return nn.Sequential(OrderedDict(short=nn.Conv2d(8, 512, 1), relu=nn.ReLU(), long=nn.Conv2d(512, 8, 3)))


def rms(x):
    return float(x.detach().square().mean().sqrt())


@pytest.fixture
def builds(monkeypatch):
    """Whether each build may use TF32."""
    flags, plan = [], building._plan

    def noting(request, made, messages):
        flags.append(made.config.get_flag(trt.BuilderFlag.TF32))
        return plan(request, made, messages)

    monkeypatch.setattr(building, "_plan", noting)
    return flags


@pytest.mark.parametrize("terms", [256, 576, 4608])
@torch.no_grad()
def test_the_simulated_error_is_that_of_sums_made_in_half(terms):
    linear, x = nn.Linear(terms, 64), torch.randn(64, terms).relu()
    linear.bias += 50  # it is added last
    exact = linear(x)
    want = rms(product_in_half(x, linear.weight.t()) + linear.bias - exact) / float(exact.abs().max())
    (trial,) = simulation.simulations(captured(linear, x))
    assert trial.error_of_half_sums(trial.sums) ** 0.5 == pytest.approx(want, rel=0.15)


@pytest.mark.parametrize("depth", [16, 64])
def test_the_simulated_error_of_attention_is_that_of_scores_made_in_half(depth):
    query, key, value = torch.randn(3, 8, 16, 16, depth)
    query *= 30  # as large as a trained model's scores
    exact = F.scaled_dot_product_attention(query, key, value)
    in_half = product_in_half(query * depth**-0.5, key.mT).softmax(-1) @ value
    (trial,) = simulation.simulations(captured(lambda *x: F.scaled_dot_product_attention(*x), query, key, value))
    want = rms(in_half - exact) / float(exact.abs().max())
    assert trial.error_of_half_sums(trial.sums) ** 0.5 == pytest.approx(want, rel=0.25)


@pytest.mark.parametrize(
    ("model", "shapes", "steps"),
    [
        (nn.Conv2d(12, 4, (3, 2), groups=2), [(1, 12, 5, 5)], 3),
        (nn.Conv2d(3, 4, 8, 8), [(1, 3, 8, 8)], 64),
        (nn.Conv2d(3, 4, 7, 2), [(1, 3, 8, 8)], 10),
        (nn.ConvTranspose2d(12, 4, 4, 2, 1), [(1, 12, 5, 5)], 3),
        (nn.Conv1d(20, 4, 5), [(1, 20, 9)], 10),
        (torch.matmul, [(2, 3, 40), (2, 40, 5)], 3),
        (lambda q, k: F.scaled_dot_product_attention(q, k, k), [(1, 2, 3, 8), (1, 2, 50, 8)], 4),
    ],
)
def test_how_often_a_sum_is_rounded(model, shapes, steps):
    (trial,) = simulation.simulations(captured(model, *map(torch.randn, shapes)))
    assert [sums.steps for sums in trial.sums.values()] == [steps]


@pytest.mark.parametrize("make", [torch.randn, torch.zeros])
def test_only_the_long_sum_is_widened(make):
    assert widened(short_then_long(), make(1, 8, 6, 6)) == ["long"]


def test_short_sums_and_kept_ones_are_left_alone():
    assert not widened(nn.Sequential(nn.Conv2d(8, 32, 1), nn.ReLU(), nn.Conv2d(32, 8, 1)), torch.randn(1, 8, 6, 6))
    assert not widened(short_then_long(), torch.randn(1, 8, 6, 6), kept={"long"})


def test_a_long_sum_that_hardly_reaches_the_result_stays_in_half():
    model = Net(lambda x, faint, loud: faint(x) / 100 + loud(x), faint=nn.Linear(4096, 64), loud=nn.Linear(4096, 64))
    assert widened(model, torch.randn(8, 4096)) == ["loud"]


def test_scores_do_not_hide_behind_the_boxes_that_share_their_tensor():
    def forward(x, boxes, scores):
        return torch.cat([boxes(x[:, :8]) * 640, scores(x)], 1).t()

    assert widened(Net(forward, boxes=nn.Linear(8, 4), scores=nn.Linear(4096, 16)), torch.randn(64, 4096)) == ["scores"]


@pytest.mark.parametrize(
    "head",
    [
        lambda y: y.argmax(1),
        lambda y: (y > 0).float(),
        lambda y: y.flatten().topk(20),
        lambda y: y[y > 0],
        lambda y: (y.flatten()[y.flatten().relu().nonzero()], y.new_zeros(0)),
        lambda y: y.masked_fill(y < 0, -torch.inf),
        lambda y: y * 1e6,
    ],
    ids=["labels", "a mask", "topk", "selected", "counted", "infinite", "beyond half"],
)
def test_whatever_the_model_makes_of_its_scores(head):
    model = Net(lambda x, body: head(body(x)), body=short_then_long())
    assert widened(model, torch.zeros(1, 8, 12, 12)) == ["body.long"]


def test_other_kinds_of_image_make_no_index_that_eager_has_not_taken():
    model = Net(lambda x, body, table: body(x + table[(x * 2).long()]), body=short_then_long(), table=torch.randn(2))
    assert widened(model, torch.zeros(1, 8, 6, 6)) == ["body.long"]


def test_all_are_widened_if_the_simulation_fails(monkeypatch):
    def exhausted(*_):
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr(simulation, "run_graph", exhausted)
    assert widened(short_then_long(), torch.randn(1, 8, 6, 6)) == ["short", "long"]


def test_the_number_of_runs_is_bounded(monkeypatch):
    products, run_graph = [], simulation.run_graph

    def counting(graph, *others):
        products.append(sum(map(simulation.is_product, graph.nodes)))
        return run_graph(graph, *others)

    monkeypatch.setattr(simulation, "_MOST_GROUPS", 3)
    monkeypatch.setattr(simulation, "run_graph", counting)
    assert widened(nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(9))), torch.randn(4, 1024))
    assert products == [9, 9, 9, 0, 9, 3, 6, 3, 3]  # three whole runs; then up to each group, and on from there


@pytest.mark.parametrize("pick", [lambda y: y, lambda y: y[y.argsort(0)[:, 0]], lambda y: y[y[:, 0] > 0]])
def test_a_run_from_a_group_on_gives_the_error_of_a_whole_run(pick):
    def forward(x, layers):
        early = layers[0](x)
        middle = pick(layers[1](early) + x)
        return early, layers[2](middle).reshape(middle.shape[0] * 2, -1), layers[3](middle) + early.mean()

    model = Net(forward, layers=nn.ModuleList(nn.Linear(64, 64) for _ in range(4)))
    capture = captured(model, torch.randn(16, 64))
    with full_float32():
        (trial,) = simulation.simulations(capture)
        groups = [[node] for node in trial.sums]
        whole = list(map(trial.error_of_half_sums, groups))
        assert len(whole) == 4 and list(trial.errors_of_half_sums(groups)) == pytest.approx(whole, rel=1e-2, abs=0)


def test_the_choice_leaves_the_random_state_alone():
    capture, state = captured(short_then_long(), torch.zeros(1, 8, 6, 6)), torch.get_rng_state()
    assert widening.products_to_widen(capture, True, ())
    assert torch.equal(state, torch.get_rng_state())


def test_what_can_fuse_with_a_product_takes_its_precision(builds):
    def forward(x, body, after):
        y = body(x).relu()
        return (after(y) + y).relu()

    model = Net(forward, body=short_then_long(), after=nn.Conv2d(8, 8, 1))
    converted = assert_matches_eager(model, torch.randn(1, 8, 6, 6), tolerance=HALF_TOLERANCE, **WIDENING)
    kinds = "CONVOLUTION", "ACTIVATION", "ELEMENTWISE"
    assert precisions(converted, *kinds) == ["half", "half", "float32", "float32", "half", "half", "half"]
    assert builds == [True]


def test_a_product_that_is_in_float32_for_its_range_may_be_in_tf32(builds):
    model = short_then_long()
    nn.init.constant_(model.short.weight, 1e-7)
    assert precisions(convert(model, torch.randn(1, 8, 6, 6), **WIDENING), "CONVOLUTION") == ["float32", "float32"]
    assert builds == [True]


def test_tf32_stays_off_beside_a_product_that_must_be_exact(builds):
    model = as_module(Net(lambda x, body, exact: (body(x), exact(x)), body=short_then_long(), exact=nn.Conv2d(8, 8, 3)))
    x = on_device(torch.randn(1, 8, 6, 6))
    converted = convert(model, x, keep_float32=["exact"], **WIDENING)
    assert precisions(converted, "CONVOLUTION") == ["half", "float32", "float32"]
    assert builds == [False]
    assert rms(runner(converted)(x)[1] - model.exact(x)) < 1e-6


@pytest.mark.parametrize(
    ("adds_in_half", "has_tf32", "options", "is_widened"),
    [
        (True, True, {}, True),
        (True, True, {"widen_sums": False}, False),
        (True, False, {}, False),
        (False, True, {}, False),
        (False, False, {"widen_sums": True}, True),
    ],
)
def test_when_sums_are_widened(monkeypatch, builds, adds_in_half, has_tf32, options, is_widened):
    monkeypatch.setattr(precautions, "adds_in_half", lambda: adds_in_half)
    monkeypatch.setattr(precautions, "has_tf32", lambda device: has_tf32)
    converted = convert(short_then_long(), torch.randn(1, 8, 6, 6), fp16_mode=True, **options)
    assert precisions(converted, "CONVOLUTION") == ["half", "float32" if is_widened else "half"]
    assert builds == [is_widened]


@needs_half
@pytest.mark.parametrize(("options", "want"), [({}, "half"), ({"widen_sums": True}, "float32")])
def test_a_model_in_half_is_widened_on_request(options, want):
    model, x = short_then_long().half(), torch.randn(1, 8, 6, 6).half()
    converted = assert_matches_eager(model, x, tolerance=HALF_TOLERANCE, **options)
    assert precisions(converted, "CONVOLUTION") == ["half", want]


@needs_half
def test_the_error_is_near_eager_halfs():
    model, x = as_module(short_then_long()), on_device(torch.randn(1, 8, 6, 6))
    converted = convert(model, x, fp16_mode=True, widen_sums=None if HAS_GPU else True)
    with adding_in_half():
        assert rms(runner(converted)(x) - model(x)) < 1.5 * rms(copy.deepcopy(model).half()(x.half()) - model(x))


@pytest.mark.parametrize(("channels", "on_the_h200"), [(64, 9.4e-4), (512, 2.4e-3)])
def test_adding_in_half_gives_the_error_that_was_measured(channels, on_the_h200):
    model, x = as_module(nn.Conv2d(channels, 64, 3, bias=False)), on_device(torch.randn(1, channels, 14, 14).relu())
    evaluate = torch2trt.reference(convert(model, x, fp16_mode=True, widen_sums=False))
    with adding_in_half():
        assert rms(evaluate(x) - model(x)) / rms(model(x)) == pytest.approx(on_the_h200, rel=0.15)


def test_diagnose_finds_no_fault_in_a_widened_product():
    assert torch2trt.diagnose(as_module(short_then_long()), on_device([torch.randn(1, 8, 6, 6)]), **WIDENING)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"widen_sums": "all"}, "must be True, False or None, not 'all'"),
        ({"widen_sums": True, "int8_mode": True}, "cannot be had with int8_mode"),
        ({"widen_sums": True, "use_onnx": True}, "cannot be had with use_onnx"),
    ],
)
def test_mistakes(options, words):
    with pytest.raises(ValueError, match=words):
        convert(short_then_long(), torch.randn(1, 8, 6, 6), **options)
