"""New weights for an engine, without a build."""

import copy
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch2trt
from support import (
    HAS_GPU,
    Net,
    as_module,
    assert_points_at,
    assert_same,
    convert,
    floats,
    needs_half,
    on_device,
    runner,
)
from torch2trt import _trt
from torch2trt._base.errors import WrongEngine
from torch2trt._build import building, refitter
from torch2trt._build.outline import outline
from torch2trt._cli import main
from torch2trt._driver import precautions, verification
from torch2trt._tools.reference import evaluated
from torch2trt._trt import quirks
from torch2trt.trt_module import engine_of

pytestmark = pytest.mark.filterwarnings("ignore:This engine is for")


def tuned(model, amount=0.2):
    """A copy in which every float has moved, a norm's statistics too."""
    model = copy.deepcopy(model)
    for x in model.state_dict().values():
        if x.is_floating_point():
            x += amount * (torch.rand_like(x) - 0.5)
    return model


def refit(model, converted, *inputs, **options):
    """On a GPU, it fails if anything is built. Elsewhere there is no refitter."""
    with mock.patch.object(building, "build", None if HAS_GPU else building.build):
        torch2trt.refit(as_module(model), converted, on_device(list(inputs)), **options)


def assert_agrees(converted, model, *inputs, tolerance=1e-5):
    inputs = on_device(inputs)
    with torch.no_grad():
        assert_same(runner(converted)(*inputs), model(*inputs), tolerance)


def refusal(model, converted, *inputs, kind=torch2trt.ConversionError):
    """The module must keep the very engine that it had."""
    engine, saved = engine_of(converted), converted.state_dict()["checksum"]
    with pytest.raises(kind) as caught:
        refit(model, converted, *inputs)
    assert engine_of(converted) is engine and converted.state_dict()["checksum"] == saved
    return str(caught.value)


def small_cnn():
    """Its norms start as zeros and ones, which a builder would like to leave out."""
    layers = [nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.BatchNorm2d(8), nn.PReLU()]
    return as_module(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)))


def scaling():
    return as_module(Net(lambda x, scale: x * scale, scale=nn.Parameter(torch.rand(4) + 1)))


@pytest.fixture
def stand_in(monkeypatch):
    """For TensorRT's refitter. Between two networks, it gives a function that refits and returns what was given."""

    def between(old, new):
        held, role_of = outline(old), {name: role for role, name in refitter._ATTRIBUTES.items()}
        own = [(layer.name, getattr(_trt.library().WeightsRole, role_of[x])) for layer in held for x in layer.weights]

        def give(missing=(), unlisted=(), messages=(), succeeds=True):
            given, engine = [], mock.Mock()
            refitting = SimpleNamespace(
                get_all=lambda: zip(*(each for each in own if each[1] not in unlisted)),
                get_missing=lambda: zip(*(each for each in own if each[1] in missing)),
                set_weights=lambda name, role, x: not given.append(_trt.read_weights(x.numpy()).tolist()),
                refit_cuda_engine=lambda: succeeds,
            )
            monkeypatch.setattr(refitter, "Engine", engine)
            monkeypatch.setattr(_trt.library(), "Refitter", lambda *_: refitting)
            refitter.refitted(engine, held, new, outline(new), list(messages))
            return given

        return give

    return between


@pytest.mark.parametrize("fp16_mode", [False, pytest.param(True, marks=needs_half)])
def test_folded_norms_follow_at_every_shape_and_after_a_checkpoint(fp16_mode, tmp_path):
    model, tolerance = small_cnn(), 1e-2 if fp16_mode else 1e-5
    shapes = {"min_shapes": [(0, 3, 6, 6)], "max_shapes": [(4, 3, 9, 6)]}
    converted = convert(model, floats(2, 3, 8, 6), refittable=True, fp16_mode=fp16_mode, **shapes)
    twin = copy.deepcopy(converted)
    for new, sample in ((tuned(model), floats(2, 3, 8, 6)), (tuned(model), floats(1, 3, 6, 6))):
        converted.save(tmp_path / "model.pth")
        converted = torch2trt.TRTModule.load(tmp_path / "model.pth")
        refit(new, converted, sample)
        for x in floats(4, 3, 9, 6), floats(1, 3, 7, 6), floats(0, 3, 6, 6):
            assert_agrees(converted, new, x, tolerance=tolerance)
    assert_agrees(twin, model, floats(2, 3, 8, 6), tolerance=tolerance)
    assert "refittable" in repr(converted)


def test_a_transformer_follows():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, ids = as_module(nn.Sequential(nn.Embedding(10, 8), layer)), torch.randint(10, (2, 5))
    converted, new = convert(model, ids, refittable=True, max_batch_size=3), tuned(model)
    refit(new, converted, ids)
    assert_agrees(converted, new, torch.randint(10, (3, 5)))


def test_weights_that_were_equal_or_trivial_may_part():
    def forward(x, a, b, one, zero, order):
        return (x * a + x.relu() * b) * one + zero, x[:, order]

    ones, x = torch.ones(1 << 16), floats(1, 1 << 16)
    members = {"a": ones * 2, "b": ones * 2, "one": torch.ones(()), "zero": torch.zeros(1), "order": torch.arange(3)}
    model = as_module(Net(forward, **members))
    converted, new = convert(model, x, refittable=True), tuned(model)
    refit(new, converted, x)
    assert_agrees(converted, new, x)
    refit(model, converted, x)
    assert_agrees(converted, model, x)
    new.order += 2
    if quirks.SKIPS_COMPILED_WEIGHTS_IN_A_REFIT:
        assert "builds into the engine" in refusal(new, converted, x)
    else:
        refit(new, converted, x)
        assert_agrees(converted, new, x)


@pytest.mark.parametrize(
    "options", [{}, {"min_shapes": [(1, 2, 3, 4)], "max_shapes": [(1, 2, 6, 4)]}], ids=["fixed", "dynamic"]
)
def test_layers_of_many_kinds_are_read_back_alike(options):
    def forward(x, floor, gain):
        y = torch.where(x > floor, x * gain, x)
        rows = torch.arange(x.shape[2], device=x.device)[:, None]
        resized = F.interpolate(y, scale_factor=2, mode="bilinear")
        return resized, F.max_pool3d(y[None], 2), y.transpose(2, 3)[..., 1:].softmax(2), y.topk(2).values, y + rows

    model, x = as_module(Net(forward, floor=torch.zeros(1), gain=nn.Parameter(torch.ones(4)))), floats(1, 2, 4, 4)
    converted = convert(model, x, refittable=True, **options)
    for new in tuned(model), tuned(model):
        refit(new, converted, x)
        assert_agrees(converted, new, floats(1, 2, 4, 4))


def test_a_recurrent_layer_follows():
    model = as_module(Net(lambda x, lstm: lstm(x)[0], lstm=nn.LSTM(8, 8)))
    converted = convert(model, floats(5, 2, 8), refittable=True, min_shapes=[(1, 2, 8)], max_shapes=[(9, 2, 8)])
    refit(new := tuned(model), converted, floats(5, 2, 8))
    assert_agrees(converted, new, floats(9, 2, 8), tolerance=1e-4)


def test_the_state_starts_from_the_new_models():
    model = as_module(Net(lambda x, total, gain: total.add_(x * gain) + 0, total=torch.zeros(4), gain=torch.ones(4)))
    converted, new = convert(model, floats(4), refittable=True), tuned(model)
    refit(new, converted, floats(4))
    assert_same(converted.get_state()["total"].cpu(), new.total.cpu(), 0)
    assert_agrees(converted, new, floats(4))


def test_arguments_by_name_may_be_given_either_way():
    class Mixer(nn.Linear):
        def forward(self, x, mask):
            return {"y": super().forward(x) * mask}

    model, (x, mask) = as_module(Mixer(4, 2)), on_device([floats(3, 4), floats(3, 2)])
    converted = torch2trt.torch2trt(model, {"x": x, "mask": mask}, output_names=["scores"], refittable=True)
    for inputs in [x, mask], {"mask": mask, "x": x}:
        torch2trt.refit(new := tuned(model), converted, inputs)
        assert_agrees(converted, new, x, mask)
    assert converted.output_names == [port.name for port in engine_of(converted).signature.outputs] == ["scores"]


def test_each_tensor_keeps_its_name_though_that_is_anothers_key():
    def forward(xs, linear):
        return {"output_1": linear(xs["input_1"]), "z": xs["z"] + 1}

    model = as_module(Net(forward, linear=nn.Linear(4, 2)))
    xs = on_device({"input_1": floats(1, 4), "z": floats(3)})
    converted = torch2trt.torch2trt(model, [xs], refittable=True)
    torch2trt.refit(new := tuned(model), converted, [xs])
    signature = engine_of(converted).signature
    assert [port.name for port in signature.inputs] == ["input_0", "input_1"]
    assert [port.name for port in signature.outputs] == ["output_0", "output_1"]
    assert_agrees(converted, new, xs)


def test_another_architecture_is_an_error_that_says_where():
    def first(x, linear):
        return F.leaky_relu(linear(x), 0.1)

    def other_function(x, linear):
        return linear(x).tanh()

    def other_slope(x, linear):
        return F.leaky_relu(linear(x), 0.2)

    model, x = as_module(Net(first, linear=nn.Linear(4, 2))), floats(3, 4)
    converted = convert(model, x, refittable=True)
    message = refusal(Net(other_function, linear=nn.Linear(4, 2)), converted, x)
    assert "another architecture" in message and "aten.leaky_relu" in message
    assert_points_at(message, "linear(x).tanh()")
    assert "float32[5, 4]" in refusal(Net(first, linear=nn.Linear(4, 5)), converted, x)
    assert "nested as [0]" in refusal(Net(lambda x, linear: [first(x, linear)], linear=nn.Linear(4, 2)), converted, x)
    assert "the result" in refusal(Net(lambda x, linear: first(x, linear) + 1, linear=nn.Linear(4, 2)), converted, x)
    assert_points_at(refusal(Net(other_slope, linear=nn.Linear(4, 2)), converted, x), "linear(x), 0.2)")
    refusal(lambda x: torch.from_numpy(x.cpu().numpy()), converted, x, kind=torch2trt.UnsupportedOpError)
    assert_agrees(converted, model, x)


def test_the_same_layers_wired_otherwise_are_an_error():
    converted = convert(lambda x, y: x - y, floats(3), floats(3), refittable=True)
    assert "other layers" in refusal(lambda x, y: y - x, converted, floats(3), floats(3))


def test_a_weight_that_a_converter_made_a_setting_of_is_never_stale():
    @torch2trt.aten_converter(torch.ops.aten._prelu_kernel.default)
    def prelu(net, x, weight):
        layer = net.network.add_activation(net.to_trt(x), _trt.library().ActivationType.LEAKY_RELU)
        layer.alpha = float(weight.constant)
        return net.from_trt(layer.get_output(0))

    converted = convert(nn.PReLU(), floats(2, 3), refittable=True)
    assert "other layers" in refusal(nn.PReLU(init=0.5), converted, floats(2, 3))


@needs_half
def test_limits_are_measured_again_and_overflow_is_refused():
    def amplifier(gain):
        model = as_module(nn.Linear(4, 4, bias=False))
        model.weight.data.fill_(gain)
        return model

    x = floats(2, 4)
    converted = convert(amplifier(1), x, refittable=True, fp16_mode=True, widen_sums=False)
    runner(converted)(on_device(x * 500))
    refit(amplifier(50), converted, x)
    with pytest.raises(OverflowError):
        runner(converted)(on_device(x * 500))
    assert "may need float32" in refusal(amplifier(20_000), converted, x)

    careful = convert(amplifier(20_000), x, refittable=True, fp16_mode=True, widen_sums=False)
    refit(amplifier(1), careful, x)  # which would not have needed float32
    assert_agrees(careful, amplifier(1), x, tolerance=1e-2)


@needs_half
def test_a_layer_scale_may_grow_into_the_range_of_half():
    scale = nn.Parameter(torch.full((4,), 1e-6))
    model = as_module(Net(lambda x, linear, scale: x + linear(x) * scale, linear=nn.Linear(4, 4), scale=scale))
    converted, new = convert(model, floats(2, 4), refittable=True, fp16_mode=True, widen_sums=False), tuned(model)
    refit(new, converted, floats(2, 4))
    assert_agrees(converted, new, floats(2, 4), tolerance=1e-2)


@needs_half
def test_the_first_conversions_choices_are_kept_and_a_poorer_one_warns(monkeypatch):
    def choose(places):
        def products_to_widen(captured, fp16_mode, kept, widened):
            products = [node.location for node in captured.graph.nodes if "addmm" in str(node)]
            return [products[place] for place in places if products[place] not in widened]

        monkeypatch.setattr(precautions, "products_to_widen", products_to_widen)

    model, x = as_module(nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))), floats(2, 4)
    choose([0])
    converted = convert(model, x, refittable=True, fp16_mode=True, widen_sums=True, keep_float32=[model[2]])
    choose([])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "With these weights")
        refit(tuned(model), converted, x)
    choose([0, 1])
    with pytest.warns(UserWarning, match="1 more product.* submodule 1"):
        refit(new := tuned(model), converted, x)
    assert_agrees(converted, new, x, tolerance=1e-2)


def test_exact_forms_outlast_the_sample_that_asked_for_them():
    model, x = as_module(nn.Sequential(nn.Linear(4, 4), nn.ReLU())), floats(2, 4)
    holed = x.index_put((torch.tensor(0), torch.tensor(0)), torch.tensor(torch.nan))
    converted, new = convert(model, holed, refittable=True), tuned(model)
    refit(new, converted, x)
    refit(new, converted, holed)
    assert_agrees(converted, new, holed)


@pytest.mark.backend
def test_an_engine_that_differs_from_eager_is_not_taken(monkeypatch):
    model, x = scaling(), floats(4)
    converted = convert(model, x, refittable=True)
    if HAS_GPU:
        monkeypatch.setattr(refitter, "refitted", lambda engine, *_: engine.handle.serialize())
    else:
        monkeypatch.setattr(verification, "_plain_call", lambda _: evaluated(engine_of(converted)))
    assert "differs from eager" in refusal(tuned(model), converted, x, kind=WrongEngine)
    assert_agrees(converted, model, x)


def test_the_refitter_must_list_and_take_all_that_changed(stand_in):
    model = as_module(nn.Conv2d(1, 2, 1))
    new, roles = copy.deepcopy(model), _trt.library().WeightsRole
    new.bias.data += 1
    give = stand_in(*(convert(each, floats(1, 1, 2, 2), refittable=True).network for each in (model, new)))
    assert give() == [new.bias.tolist()]
    assert give(missing=[roles.KERNEL]) == [new.bias.tolist(), new.weight.flatten().tolist()]
    with pytest.raises(torch2trt.BuildError, match="builds into the engine: aten"):
        give(unlisted=[roles.BIAS])
    with pytest.raises(torch2trt.BuildError, match="builds into the engine: aten"):
        give(messages=["Skipping refitting aten_convolution_default _1_constant."])
    with pytest.raises(torch2trt.BuildError, match="did not take the weights"):
        give(succeeds=False)


@pytest.mark.rtx
def test_where_compiled_weights_are_skipped_the_models_floats_are_kept_from_the_compiler(stand_in, monkeypatch):
    def forward(x, linear, norm, table, gain, order):
        return (norm(linear(x)) * gain + table[: len(x)])[:, order], table

    monkeypatch.setattr(quirks, "SKIPS_COMPILED_WEIGHTS_IN_A_REFIT", True)
    members = {"linear": nn.Linear(4, 4), "norm": nn.LayerNorm(4), "table": floats(3, 4), "gain": torch.ones(())}
    model, x = as_module(Net(forward, **members, order=torch.tensor([2, 0]))), floats(2, 4)
    new, reordered = tuned(model), copy.deepcopy(model)
    reordered.order += 1
    first, second, third = (convert(each, x, refittable=True, max_batch_size=3) for each in (model, new, reordered))
    assert_agrees(second, new, floats(3, 4))
    assert len(stand_in(first.network, second.network)()) == 7
    with pytest.raises(torch2trt.BuildError, match="builds into the engine: aten\\.index"):
        stand_in(first.network, third.network)()


def test_mistakes_in_the_arguments():
    model, x = scaling(), floats(4)
    assert "refittable=True" in refusal(model, convert(model, x), x, kind=ValueError)
    converted = convert(model, x, refittable=True)
    assert "has the shape (2, 4)" in refusal(model, converted, floats(2, 4), kind=ValueError)
    assert "float16" in refusal(model, converted, x.half(), kind=TypeError)
    with pytest.raises(TypeError, match="the model and then its TRTModule"):
        torch2trt.refit(converted, model, [x])
    with pytest.raises(TypeError, match="inputs must be a list"):
        torch2trt.refit(model, converted, x)
    saved = converted.state_dict()
    saved["recipe"]["kept"].append("")
    with pytest.raises(RuntimeError, match="checksum"):
        torch2trt.TRTModule().load_state_dict(saved)


@pytest.mark.parametrize(
    "options",
    [
        {"int8_mode": True},
        {"use_onnx": True},
        {"shape_profiles": [[(4,)]]},
        {"default_device_type": SimpleNamespace(name="DLA")},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_cannot_be_refitted_is_refused_at_conversion(options):
    with pytest.raises(ValueError, match="refittable=True cannot be had with"):
        convert(scaling(), floats(4), refittable=True, **options)


def test_the_command_refits_in_another_process(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    model, new = "torch.nn:PReLU --model-arg num_parameters=4", tuned(nn.PReLU(4))
    torch.save(new.state_dict(), "new.pt")
    assert main(f"convert {model} --shape 1..3x4 --refittable -o a.engine".split()) == 2
    assert main(f"convert {model} --shape 1..3x4 --refittable -o a.pth".split()) == 0
    before = Path("a.pth").read_bytes()
    assert main(["refit", "a.pth", "torch.nn:ReLU", "-o", "a.pth"]) == 3
    assert "another architecture" in capsys.readouterr().err and Path("a.pth").read_bytes() == before

    words = f"refit a.pth {model} --weights new.pt -o b.pth".split()
    subprocess.run([sys.executable, "-m", "torch2trt", *words], check=True)
    first, second = map(torch2trt.TRTModule.load, ["a.pth", "b.pth"])
    if HAS_GPU:
        assert_agrees(second, as_module(new), floats(3, 4))
    refit(new, first, floats(2, 4))
    assert engine_of(first).recipe == engine_of(second).recipe

    torch.save(floats(10, 4), "stack.pt")
    assert main(f"refit b.pth {model} --inputs stack.pt -o served/".split()) == 0
    assert main(f"refit served {model} -o c.pth".split()) == 2
    assert "is not refittable" in capsys.readouterr().err
