"""The comparer, as `verify` and a conversion both use it: each channel by its own scale, and no false alarm."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch2trt
from random_weights import scenes, settle_norms
from support import DEVICE, HAS_GPU, Net, as_module, checked_conversions, convert, floats, on_device
from support.adding_in_half import adding_in_half
from torch2trt import verify
from torch2trt._base.errors import WrongEngine
from torch2trt._driver import attempts, verification
from torch2trt._ir.ports import Output
from torch2trt._numerics import Rounding
from torch2trt._numerics.comparer import compare, ties
from torch2trt._numerics.eager import Eager
from torch2trt._numerics.oracle import Oracle
from torch2trt.trt_module import engine_of

PRECISIONS = pytest.mark.parametrize("fp16_mode", [False, True], ids=["float32", "half"])


@pytest.fixture(autouse=True)
def verifying():
    with checked_conversions():
        yield


def assert_passes(model, *inputs, **options):
    """A conversion that needed a cure would warn, which is an error here."""
    model = as_module(model)
    converted = convert(model, *inputs, **options)
    report = verify(model, converted, on_device(list(inputs)))
    assert report, report
    return converted


def assert_fails(model, engine, x, fp16_mode):
    """`engine` is another model, which stands in for what was built."""
    model, engine, x = as_module(model), as_module(engine), on_device(x)
    converted = convert(engine, x, fp16_mode=fp16_mode)
    report = verify(model, converted, [x])
    assert not report and "in eager." in str(report), report
    assert "output_0 is off by" in judged_after_a_build(model, engine, x, fp16_mode)


def judged_after_a_build(model, engine, x, fp16_mode=True):
    """The first mismatch of a function that stands in for the model's engine."""
    stand_in = mock.patch.object(verification, "_plain_call", lambda _: lambda given: engine(*given))
    with stand_in, mock.patch.object(attempts, "FALLBACKS", ()):
        try:
            convert(model, x, fp16_mode=fp16_mode, widen_sums=False)
        except WrongEngine as error:
            return str(error)
    return ""


class Detector(nn.Module):
    """Boxes up to 640 and scores up to 1, in one tensor."""

    def __init__(self, layout, classes=6):
        super().__init__()
        self.layout, self.body = layout, nn.Sequential(nn.Conv2d(8, 8, 1), nn.SiLU())
        self.boxes, self.scores = nn.Conv2d(8, 4, 1), nn.Conv2d(8, classes, 1)

    def forward(self, x):
        x = self.body(x)
        return self.layout(torch.cat([self.boxes(x).sigmoid() * 640, self.scores(x).sigmoid()], 1))


LAYOUTS = {
    "channels": lambda y: y.flatten(2),
    "columns": lambda y: y.flatten(2).transpose(1, 2),
    "planes": lambda y: y,
    "one row": lambda y: y[:, :, 0, 0],
    "flat": lambda y: y.flatten(),
}


@pytest.mark.parametrize(
    ("layout", "fp16_mode"), [*((layout, True) for layout in LAYOUTS), ("channels", False)], ids=str
)
def test_spoilt_scores_beside_boxes_are_found(layout, fp16_mode):
    model = Detector(LAYOUTS[layout])
    spoilt = copy.deepcopy(model)
    spoilt.scores.bias.data[-1] -= 1
    assert_fails(model, spoilt, floats(1, 8, 12, 12), fp16_mode)


def test_a_dead_channel_that_wakes_beside_boxes_is_found():
    def decode(x, head, shift):
        return torch.cat([head(x) * 640, (head(x)[:, :1] - 9).relu() + shift], 1)

    head = nn.Conv2d(8, 4, 1)
    model, woken = (Net(decode, head=head, shift=shift) for shift in (0.0, 0.3))
    assert_fails(model, woken, floats(1, 8, 12, 12), True)


def test_scores_beside_boxes_are_found_in_rows_too():
    def kept(x, gain):
        return torch.cat([x[:, :4] * 640, x[:, 4:].sin() * gain], 1)[x[:, 0] > 0]

    x = on_device(floats(40, 5))
    converted = convert(Net(kept, gain=1.0), x)
    assert verify(Net(kept, gain=1.0), converted, [x]) and not verify(Net(kept, gain=1.01), converted, [x])


def awkward_channels():
    """Constant, nearly so, dead, about to wake, too small for half, saturated, and small by cancellation."""
    first, last = nn.Conv2d(8, 64, 1), nn.Conv2d(64, 64, 3, padding=1)
    first.weight.data[32:], first.bias.data[32:] = first.weight.data[:32] * (1 + 1e-5), first.bias.data[:32]
    weight, bias = last.weight.data, last.bias.data
    weight[:4], weight[4:8] = 0, weight[4:8] * 1e-4
    weight[8:12], bias[8:12] = weight[8:12] * 1e-9, 0
    weight[12:20, 32:], bias[12:20] = -weight[12:20, :32], 0
    bias[20:24], bias[24:28] = -15, 15
    x = floats(1, 8, 12, 12)
    with torch.no_grad():
        bias[28:60] -= last(first(x))[0, 28:60].amax((1, 2)) + torch.linspace(-1e-3, 1e-3, 32)

    def heads(y):
        return y, y.relu(), y.sigmoid(), F.gelu(y), y.relu().mean((2, 3)), y.log_softmax(1), y > 0, y.argmax(1)

    return nn.Sequential(first, last, Net(heads)), x


@PRECISIONS
def test_awkward_channels_raise_no_alarm(fp16_mode):
    with adding_in_half():
        assert_passes(*awkward_channels(), fp16_mode=fp16_mode, widen_sums=False)


def test_long_sums_in_half_raise_no_alarm():
    def heads(y):
        return y, y.mean((2, 3)), y[:, :1] > 0, y.argmax(1)

    with adding_in_half():
        model = nn.Sequential(nn.Conv2d(1024, 16, 3, padding=1), Net(heads))
        assert_passes(model, floats(1, 1024, 12, 12), fp16_mode=True, widen_sums=False)


def amplifying(depth):
    layers = [(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(depth)]
    body = nn.Sequential(nn.Conv2d(3, 16, 1), *(layer for block in layers for layer in block), nn.Conv2d(16, 8, 1))
    return as_module(settle_norms(body, scenes(4, 24, 24)))


@pytest.mark.parametrize("depth", [1, 12])
def test_ten_times_the_error_of_eager_half_passes(depth):
    def engine(x):
        exact, rounded = body(x), x.half().float()
        for layer in copy.deepcopy(body).half().float():
            rounded = layer(rounded).half().float()
        return heads(exact + 10 * (rounded - exact))

    def heads(y):
        return y, y.argmax(1), y.mean((2, 3))

    body = amplifying(depth)
    assert not judged_after_a_build(nn.Sequential(body, Net(heads)), engine, scenes(1, 24, 24))


def test_a_model_that_amplifies_rounding_excuses_no_lost_channel_or_labels():
    def heads(y):
        return torch.cat([y[:, :4] * 640, (y[:, 4:] * 4).sigmoid()], 1), y.argmax(1)

    def engine(x):
        boxes_and_scores, labels = heads(body(x))
        return boxes_and_scores.index_fill(1, labels.new_tensor([5]), 0), torch.zeros_like(labels)

    body = amplifying(20)
    found = judged_after_a_build(nn.Sequential(body, Net(heads)), engine, scenes(1, 24, 24))
    assert "output_0 is off by" in found and "output_1 differs in" in found


@pytest.mark.parametrize("scale", [3e3, 1e8])
def test_large_values_raise_no_alarm(scale):
    model = nn.Sequential(nn.Conv2d(8, 8, 1), Net(lambda y: y.float() * (scale / 1000)))
    assert_passes(model, (floats(1, 8, 12, 12) * 3000).round(), fp16_mode=True)


@pytest.mark.parametrize(("fp16_mode", "saturated"), [(False, 3000), (True, 150), (True, 3000)])
def test_scores_tied_at_one_pass_through_topk_and_nms(fp16_mode, saturated):
    ops = pytest.importorskip("torchvision.ops")

    def detect(x, head, anchors, overlap=0.5):
        y = head(x)
        scores, places = (y[:, 4] + x[:, 0]).sigmoid().topk(100)
        boxes = torch.cat([anchors - 20 * y[:, :2].sigmoid(), anchors + 20 * y[:, 2:4].sigmoid()], 1)[places]
        labels = y[:, 5:].argmax(1)[places]
        best = ops.nms(boxes, scores, overlap)
        return boxes, labels, boxes[best], scores[best], labels[best]

    x, anchors = floats(4096, 16), torch.cartesian_prod(*[torch.arange(64.0) * 4] * 2)
    x[torch.randperm(4096)[:saturated], 0] = torch.linspace(12, 30, saturated)
    model = Net(detect, head=nn.Linear(16, 9), anchors=anchors)
    converted = assert_passes(model, x, fp16_mode=fp16_mode)
    moved = as_module(Net(detect, head=model.head, anchors=anchors + 1000))
    outputs = verify(moved, converted, [on_device(x)]).to_dict()["calls"][0]["outputs"]
    assert not outputs[0]["agrees"] and not outputs[2]["agrees"]


def test_a_grey_level_may_round_the_other_way():
    transforms = pytest.importorskip("torchvision.models").ResNet18_Weights.DEFAULT.transforms(antialias=True)
    photograph = torch.randint(256, (1, 3, 375, 500), dtype=torch.uint8)
    converted = assert_passes(transforms, photograph)
    brighter = as_module(lambda x: transforms(x) + 1 / 255 / 0.225)
    assert not verify(brighter, converted, [on_device(photograph)])


def test_a_long_list_of_places_near_a_threshold():
    model = nn.Sequential(nn.Conv2d(8, 8, 1), Net(lambda y: (y[0] > 0).nonzero()))
    assert_passes(model, floats(1, 8, 96, 96), fp16_mode=True)


@pytest.mark.models
@pytest.mark.parametrize("size", [(64, 128), pytest.param((512, 1024), marks=pytest.mark.gpu)], ids=["small", "full"])
def test_labels_that_nearly_tie_raise_no_alarm(size):
    segmenters = pytest.importorskip("segmenters")
    if HAS_GPU and size[0] < 512:
        pytest.skip("the full size runs here")
    model = settle_norms(segmenters.deeplabv3_resnet50().to(DEVICE), scenes(8, 96, 128).to(DEVICE))
    converted = torch2trt.torch2trt(model, [torch.randn(1, 3, *size, device=DEVICE)], fp16_mode=True)
    assert engine_of(converted).signature.precision == "half"


def counted_oracle(tail):
    """For a convolution in half precision. Also gives a right engine's result, and a list of eager's runs."""
    layer, x, runs = as_module(nn.Conv2d(16, 20, 3)), on_device(floats(1, 16, 96, 96)), []

    @contextlib.contextmanager
    def running(mode, given):
        runs.append(mode)
        with torch.no_grad(), mode:
            results = [tail(layer(given(x)))]
        yield results

    with torch.no_grad():
        got = tail(F.conv2d(x.half().float(), layer.weight.half().float(), layer.bias).half().float())
    return Oracle(Eager(running), Rounding.in_a_conversion("half")), got.cpu(), runs


TAILS = {"labels": lambda y: y.argmax(1), "floats": lambda y: (y * 40).sin()}


@pytest.mark.parametrize("tail", TAILS.values(), ids=TAILS)
def test_one_draw_settles_the_doubts_about_a_right_engine(tail):
    oracle, got, runs = counted_oracle(tail)
    (finding,) = compare(oracle, [Output("y", got.dtype)], [got])
    assert finding.agrees and not torch.equal(got, finding.want) and len(runs) == 2


def test_one_draw_allows_no_score_more_than_four_do():
    oracle, _, runs = counted_oracle(TAILS["labels"])
    step = oracle.lineages[0].ranking.step
    stages = oracle.spreads(step)
    early, full = next(stages), next(stages)
    assert (early <= full).all() and early.any() and len(runs) == 1 + 4
    assert torch.equal(next(oracle.spreads(step)), full)  # another output's first look uses all that were made


def test_one_draw_allows_no_float_more_than_four_do():
    oracle, got, _ = counted_oracle(TAILS["floats"])
    for engines in (got, got + 1):
        unmeasured, early, full, *_ = oracle.tolerances(0, engines)
        assert (unmeasured <= early).all() and (early <= full).all()


def test_a_result_that_is_not_finite_is_not_judged_by_one_draw_and_has_as_many_stages():
    oracle, got, _ = counted_oracle(TAILS["floats"])
    stages = list(oracle.tolerances(0, got.log()))
    assert torch.equal(stages[0], stages[1]) and len(stages) == len(list(oracle.tolerances(0, got)))


@pytest.mark.parametrize("sizes", [[0.0], [3, 0, 1e-42, 1], [2, 2, float("inf")], [float("inf")], range(1001)], ids=str)
def test_the_usual_deviation_is_torchs_median(sizes):
    sizes = torch.tensor(sizes, dtype=torch.float32)
    assert ties._median(on_device(sizes)) == float(sizes.median())
