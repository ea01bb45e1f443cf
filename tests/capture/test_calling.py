"""Models as people write and call them, and `torch2trt.check`."""

import dataclasses
import io
from collections import OrderedDict, namedtuple

import pytest
import torch
from torch import nn

import torch2trt
from support import (
    Net,
    as_module,
    assert_matches_eager,
    assert_points_at,
    assert_same,
    convert,
    floats,
    on_device,
    refusal,
    runner,
)
from torch2trt import _trt
from torch2trt._build import building
from torch2trt._driver.opening import opened
from torch2trt._ir import records
from torch2trt._ir.options import Options
from torch2trt._ir.signature import Signature
from torch2trt.trt_module import engine_of

X, Y = on_device([floats(2, 3), floats(2, 3)])


class Masked(nn.Module):
    def forward(self, x, bias=None, mask=None, *, scale=1):
        return (x if bias is None else x + bias) * (1 if mask is None else mask) * scale


def through_a_checkpoint(converted):
    """It keeps its network, for the evaluator."""
    saved = io.BytesIO()
    torch.save(engine_of(converted).signature.to_dict(), saved)
    engine_of(converted).signature = Signature.from_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    return runner(converted)


def test_inputs_by_keyword():
    model, shapes = as_module(Masked()), {"max_shapes": {"x": (4, 3), "mask": (4, 3), "scale": 2}}
    converted = torch2trt.torch2trt(model, {"scale": 2, "mask": X, "x": X}, **shapes)
    assert converted.input_names == ["mask", "x"]
    run = through_a_checkpoint(converted)
    assert_same([run(x=X, mask=Y, scale=2), run(X, scale=2, mask=Y)], [model(X, mask=Y, scale=2)] * 2, 1e-6)
    for positional, named in [
        ((X, Y), {"scale": 2}),
        ((X,), {"bias": Y, "scale": 2}),
        ((X,), {"mask": Y}),
        ((X, 2, Y), {}),
    ]:
        with pytest.raises(TypeError, match=r"converted with the arguments \(x, \*, scale, mask\)"):
            run(*positional, **named)


@pytest.mark.parametrize(
    ("nested", "names", "wanted"),
    [
        (lambda a, b, c: {"z": a, "y": b, "x": c}, "z y x", "z y x"),
        (lambda a, b, c: {"z": a, "y": b, "x": c}, "p q r", "r q p"),  # by sorted keys
        (lambda a, b, c: {"z": a, "y": b, "x": c}, "y p q", "q y p"),
        (lambda a, b, c: [a, namedtuple("Pair", "y x")(b, c)], "x y p", "p y x"),
        (lambda a, b, c: [a, dataclasses.make_dataclass("Pair", "yx")(b, c)], "x y p", "p y x"),
        (lambda a, b, c: {"z": [a], "y": {"v": b}, "x": {"v": c}}, "v z y", "z y v"),  # two have the key v
        (lambda a, b, c: [a, b, {"y": {"x": c}}], "y x p", "x p y"),  # one has both keys
    ],
)
def test_a_name_that_is_one_tensors_key_goes_to_it(nested, names, wanted):
    """The three tensors are known by their lengths."""
    tensors, widths = on_device([floats(1), floats(2), floats(3)]), dict(zip(wanted.split(), (1, 2, 3)))
    with opened(lambda *own: nested(*own), tensors, Options(output_names=names.split()), builds=False) as request:
        assert dict(zip(request.options.output_names, (y.shape[0] for y in request.captured.graph.outputs))) == widths
    with opened(lambda _: X + 1, [nested(*tensors)], Options(input_names=names.split()), builds=False) as request:
        assert {port.name: port.max_shape[0] for port in request.ports} == widths


def test_a_list_of_inputs_can_be_passed_by_name_too():
    assert_same(runner(convert(Masked(), X, X))(bias=Y, x=X), X + Y, 1e-6)


@dataclasses.dataclass(frozen=True)
class Found:
    scores: torch.Tensor
    name: str = "found"
    extra: object = None


def test_dataclasses_go_in_and_out():
    converted = convert(lambda given: [Found(given.scores * 2, extra=Found(given.scores.argmax(1)))], Found(X))
    (got,) = through_a_checkpoint(converted)(Found(Y))
    assert (type(got), got.name, got.extra.extra) == (Found, "found", None)
    assert_same([got.scores, got.extra.scores], [Y * 2, Y.argmax(1)], 0)


def test_a_dataclass_that_is_not_imported_gets_a_stand_in():
    got = records.dataclass_instance("not_a_module:Boxes", ["corners"], [3])
    assert (type(got).__name__, dataclasses.asdict(got)) == ("Boxes", {"corners": 3})


def test_a_result_in_the_style_of_hugging_face():
    @dataclasses.dataclass
    class Output(OrderedDict):
        loss: object = None
        logits: object = None

        def __post_init__(self):
            self["logits"] = self.logits

    got = through_a_checkpoint(convert(lambda x: Output(logits=-x), X))(Y)
    assert got.loss is None
    assert_same([got.logits, got["logits"], got[0], *got.to_tuple(), got.pop("logits")], [-Y] * 5, 0)


def test_writes_to_inputs_reach_the_caller():
    def forward(x, y):
        x[0].mul_(2)
        return torch.relu_(y), x.sum()

    sample = [X.clone(), Y.clone()]
    run = through_a_checkpoint(convert(forward, *sample))
    assert_same(sample, [X, Y], 0)
    ours, eagers = ([Y.t().clone().t(), X.clone()] for _ in range(2))
    assert_same([run(*ours), ours], [forward(*eagers), eagers], 1e-6)
    with pytest.raises(ValueError, match="shares its memory"):
        run(ours[0], ours[0])


def test_reshaping_an_input_in_place_is_refused():
    assert_points_at(refusal(lambda x: x.unsqueeze_(0) * 2, X), "unsqueeze_")


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
def test_an_integer_divided_by_zero_fails_the_call(divide):
    converted = assert_matches_eager(lambda a, b: divide(a, b), torch.tensor([7, -7]), torch.tensor([2, 3]))
    with pytest.raises(ValueError, match=r"(?s)divided by 0 .*test_calling\.py line"):
        runner(converted)(*on_device([torch.tensor([7, -7]), torch.tensor([2, 0])]))


def test_a_quotient_too_large_for_its_remainder_fails_the_call():
    with pytest.raises(ValueError, match=r"quotient below 2\*\*30.*test_calling\.py"):
        through_a_checkpoint(convert(lambda x: x % 0.1, X))(X * 1e12)


@pytest.fixture
def without_builds(monkeypatch):
    monkeypatch.setattr(building, "build", None)


def test_check_passes_a_model_on_the_cpu(without_builds):
    verdict = torch2trt.check(nn.Conv1d(2, 2, 1).eval(), [floats(1, 2, 3)], fp16_mode=True, max_batch_size=4)
    assert verdict
    assert "not built" in str(verdict)


@pytest.mark.parametrize("has_tensorrt", [True, False])
def test_check_lists_what_stands_in_the_way(without_builds, monkeypatch, has_tensorrt):
    def forward(x):
        y = x.lgamma()
        return y.long() ** y.long()

    monkeypatch.setattr(_trt, "can_define_networks", lambda: has_tensorrt)
    verdict = torch2trt.check(Net(forward), [X])
    assert not verdict
    assert_points_at(str(verdict), "lgamma")
    assert ("exponent" in str(verdict)) == has_tensorrt
    assert ("tensorrt-rtx" in str(torch2trt.check(torch.relu, [X]))) != has_tensorrt


@pytest.mark.skipif(not hasattr(nn, "RMSNorm"), reason="this torch has no RMSNorm")
def test_rms_norm_has_eagers_default_epsilon():
    assert_matches_eager(nn.RMSNorm(3).half(), (X / 100).half(), tolerance=4e-3)
