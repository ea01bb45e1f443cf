"""Models that round their own values to levels, as after quantisation-aware training."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization

from support import (
    Net,
    as_module,
    assert_matches_eager,
    convert,
    floats,
    layer_types,
    on_device,
    refusal,
    runner,
)
from support.qdq import in_int8, steps
from torch2trt import BuildError, _trt
from torch2trt._build import building, probes
from torch2trt._evaluator.table import LAYERS

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*reduce_range")
X = floats(2, 16, 4, 4)
SCALES, ZEROS = torch.linspace(0.01, 0.1, 16), torch.arange(16, dtype=torch.int32)


def settled(model):
    """With its scales measured, and its observers off."""
    model = as_module(model)
    with torch.no_grad():
        model(on_device(X))
    return model.apply(quantization.disable_observer)


def rounded(x, step=0.02, zero=0, low=-128, high=127):
    return torch.fake_quantize_per_tensor_affine(x, step, zero, low, high)


def test_levels_that_int8_has_become_qdq_layers():
    def forward(x):
        settings = (0, -128, 127), (128, 0, 255), (0, 0, 127), (60, 0, 127), (0, -127, 127), (3, 0, 15)
        return [rounded(x, 0.01 + number / 1000, *each) for number, each in enumerate(settings)]

    converted = assert_matches_eager(forward, X, tolerance=1e-6)
    assert layer_types(converted).count("QUANTIZE") == 6


def test_other_levels_are_computed_by_plain_layers():
    def forward(x, step, scales, zeros):
        return [
            rounded(x, 0.005, 0, 0, 255),
            rounded(x, 1e-4, 7, -32768, 32767),
            rounded(x, step, zeros[3], 0, 127),
            rounded(x.half(), 0.25),
            torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, 0, 63),
            torch.fake_quantize_per_channel_affine(x, scales, zeros + 0.3, 1, 0, 63),
            torch._fake_quantize_learnable_per_channel_affine(x, scales, zeros * 5.4, 1, 0, 63),
            torch._fake_quantize_learnable_per_tensor_affine(x, scales[:1], scales[1:2] + 9.7, 0, 255),
        ]

    if torch.__version__ < "2.2" and not torch.cuda.is_available():
        pytest.skip("this torch rounds no half values on the CPU")
    model = Net(forward, scales=SCALES, zeros=ZEROS)
    converted = assert_matches_eager(model, X, torch.tensor(0.03), tolerance=1e-6, max_shapes=[(3, 16, 4, 4), ()])
    assert "QUANTIZE" not in layer_types(converted)


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_product_is_int8_with_the_models_own_scales(per_channel):
    def forward(x, weight, norm, round_weight):
        return norm(F.conv2d(F.max_pool2d(rounded(x), 2), round_weight(weight))).relu()

    make = quantization.default_per_channel_weight_fake_quant if per_channel else quantization.default_weight_fake_quant
    norm = nn.BatchNorm2d(16)
    norm.running_var.copy_(SCALES)
    model = settled(Net(forward, weight=nn.Parameter(floats(16, 16, 1, 1)), norm=norm, round_weight=make()))
    converted = assert_matches_eager(model, X, tolerance=1e-5)
    assert in_int8(converted) == [True]
    assert steps(converted)[0] == pytest.approx([0.02])


def test_weights_that_the_model_leaves_alone_are_rounded_only_by_int8_mode():
    model = Net(lambda x, conv: conv(rounded(x)), conv=nn.Conv2d(16, 16, 1))
    assert in_int8(assert_matches_eager(model, X, tolerance=1e-3 if torch.cuda.is_available() else 1e-5)) == [False]
    converted = convert(model, X, int8_mode=True)
    assert in_int8(converted) == [True]
    assert steps(converted)[:-1] == [pytest.approx([0.02])]


@pytest.mark.parametrize("version", [0, 1], ids=["plain", "fused"])
def test_a_model_that_torch_prepared_for_training(version):
    torch.manual_seed(0)
    layers = nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 1), nn.Flatten()
    layers[1].weight.data = torch.linspace(-2, 2, 16)
    model = nn.Sequential(quantization.QuantStub(), *layers, nn.Linear(256, 4))
    model = quantization.fuse_modules_qat(model, ["1", "2", "3"])
    model.qconfig = quantization.get_default_qat_qconfig("fbgemm", version)
    model = settled(quantization.prepare_qat(model))
    before = {name: x.clone() for name, x in model.state_dict().items()}
    converted = assert_matches_eager(model, X, tolerance=1e-5)
    assert in_int8(converted) == [True, True]
    layers = [layer for layer in _trt.layers_of(converted.network) if _trt.layer_type(layer) == "ELEMENTWISE"]
    arithmetic = [op for layer in layers if (op := _trt.downcast(layer).op.name) in ("SUM", "SUB", "PROD", "DIV")]
    assert arithmetic == ["SUM"]  # the linear layer's bias, and nothing of the norm
    assert all(torch.equal(x, before[name]) for name, x in model.state_dict().items())


def test_a_call_that_would_round_nan_fails():
    run = runner(assert_matches_eager(lambda x: rounded(x.sqrt()), X.abs(), tolerance=1e-6))
    with pytest.raises(ValueError, match="Call nan_to_num first"):
        run(on_device(-X.abs()))


@pytest.mark.rtx
@pytest.mark.parametrize(
    "fault",
    [
        lambda levels, is_weight: levels.clamp(min=-127) if is_weight else levels,
        lambda levels, is_weight: levels if is_weight else levels.clamp(min=-127),
    ],
    ids=["weights", "activations"],
)
def test_what_a_tensorrt_rounds_wrongly_stays_in_floats(fault, monkeypatch):
    def forward(x, weight):
        return [F.conv2d(rounded(x, 0.01), rounded(weight, 0.01, 0, low)) for low in (-128, -127)]

    quantize = LAYERS["QUANTIZE"]
    monkeypatch.setitem(LAYERS, "QUANTIZE", lambda layer, x, scale: fault(quantize(layer, x, scale), scale.ndim))
    monkeypatch.setattr(probes, "_verdicts", {})
    with pytest.warns(UserWarning, match="slower, exact route"):
        converted = assert_matches_eager(Net(forward, weight=nn.Parameter(floats(8, 16, 1, 1))), X, tolerance=1e-5)
    assert in_int8(converted) == [False, False]


def test_plain_layers_follow_a_failed_build(monkeypatch):
    def plan(request, made, messages):
        if _trt.count_layers(made.network, "QUANTIZE"):
            raise BuildError("no kernel")
        return true_plan(request, made, messages)

    true_plan = building._plan
    monkeypatch.setattr(building, "_plan", plan)
    with pytest.warns(UserWarning, match="tries again without INT8 for its fake quantisation"):
        assert_matches_eager(rounded, X, tolerance=1e-6)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_rows_that_a_mask_picks():
    assert_matches_eager(
        lambda x: torch.fake_quantize_per_tensor_affine(x[x[:, 0] > 0], 0.125, 0, 0, 255), floats(9, 3)
    )


@pytest.mark.skipif(torch.__version__ < "2.11", reason="older torch stops the capture there")
@pytest.mark.filterwarnings("ignore:.*quantize_per_tensor")  # it is deprecated
def test_a_model_with_integer_tensors_is_told_which_to_pass():
    message = refusal(lambda x: torch.quantize_per_tensor(x, 0.1, 3, torch.quint8).dequantize(), floats(4))
    assert "the one from before that step" in message


@pytest.mark.skipif(torch.cuda.is_available(), reason="such a model runs only on the CPU")
@pytest.mark.filterwarnings("ignore")  # all of it is deprecated
def test_so_is_one_that_was_quantised_dynamically():
    model = quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))
    assert "the one from before that step" in refusal(model, floats(2, 4))


def test_a_traced_model():
    model = torch.jit.trace(settled(quantization.FusedMovingAvgObsFakeQuantize(quant_max=127)), on_device(X))
    converted = assert_matches_eager(model, X, tolerance=1e-6)
    assert "QUANTIZE" in layer_types(converted)


@pytest.mark.parametrize("make", [quantization.FakeQuantize, quantization.FusedMovingAvgObsFakeQuantize])
def test_an_observer_that_is_on_is_refused(make):
    assert "disable_observer" in refusal(settled(make()).apply(quantization.enable_observer), X)
