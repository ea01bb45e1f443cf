"""TF32 is used where eager may use it, and rounds no product that eager computes exactly."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch2trt
from support import HAS_GPU, Net, as_module, assert_same, convert, floats, layer_types, on_device, runner
from torch2trt import trt
from torch2trt._build import building
from torch2trt._trt import quirks

pytestmark = pytest.mark.skipif(HAS_GPU and torch.cuda.get_device_capability() < (8, 0), reason="this GPU has no TF32")
IMAGE = floats(1, 16, 32, 32)


@pytest.fixture
def allow():
    def allow(convolutions=True, matrix_products=False):
        torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = convolutions, matrix_products

    yield allow
    allow(False)


@pytest.fixture
def flags(monkeypatch):
    """The builder's switch in each build."""

    def noting(request, made, messages):
        flags.append(made.config.get_flag(trt.BuilderFlag.TF32))
        return plan(request, made, messages)

    flags, plan = [], building._plan
    monkeypatch.setattr(building, "_plan", noting)
    return flags


@pytest.fixture
def uses_tf32(flags):
    """Converts, and says whether the switch was on. The module must say the same."""

    def uses_tf32(model, *inputs, **options):
        uses_tf32.converted = convert(model, *inputs, **options)
        assert ("precision: tf32" in repr(uses_tf32.converted)) == flags[-1]
        return flags[-1]

    return uses_tf32


def backbone():
    return nn.Sequential(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU())


def classifier(classes=10):
    return nn.Sequential(backbone(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, classes))


@pytest.mark.parametrize("convolutions", [False, True])
@pytest.mark.parametrize("matrix_products", [False, True])
def test_each_kind_of_product_follows_its_own_flag(allow, uses_tf32, convolutions, matrix_products):
    allow(convolutions, matrix_products)
    assert uses_tf32(backbone(), IMAGE) == convolutions
    assert uses_tf32(nn.Linear(32, 8), IMAGE) == matrix_products
    assert not uses_tf32(nn.ReLU(), IMAGE)


@pytest.mark.parametrize("options", [{}, {"max_batch_size": 3}])
def test_a_classifier_has_tf32_convolutions_and_an_exact_head(allow, uses_tf32, options):
    def forward(image, features, body, head):
        return body(image), head(features)

    allow()
    model = as_module(Net(forward, body=classifier(), head=nn.Linear(256, 32)))
    inputs = on_device([floats(2, 16, 32, 32), torch.randn(2, 256)])
    assert uses_tf32(model, *inputs, **options)
    assert "MATRIX_MULTIPLY" not in layer_types(uses_tf32.converted)
    scores, exact = runner(uses_tf32.converted)(*inputs)
    torch.testing.assert_close(exact, model.head(inputs[1]), rtol=0, atol=5e-6)  # TF32 would be 100 times as far
    torch.testing.assert_close(scores, model.body(inputs[0]), rtol=0, atol=2e-3)
    assert torch2trt.verify(model, uses_tf32.converted, inputs)


def test_nan_passes_a_head_that_is_spelled_out(allow, uses_tf32):
    allow()
    model, holed = as_module(classifier()), on_device(floats(2, 16, 32, 32))
    assert uses_tf32(model, holed)
    holed[0, 3, 4, 5] = torch.nan
    with pytest.raises(ValueError, match="holds nan"):
        runner(uses_tf32.converted)(holed)
    assert_same(runner(convert(model, holed))(holed), model(holed), 2e-3)


@pytest.mark.parametrize(
    "head",
    [
        lambda y, weight: F.linear(y, weight),
        lambda y, weight: y @ y.transpose(2, 3),
        lambda y, weight: F.scaled_dot_product_attention(y, y, y),
    ],
    ids=["too large to spell out", "of two computed matrices", "attention"],
)
def test_any_other_exact_product_keeps_the_switch_off(allow, uses_tf32, head):
    allow()
    model = Net(lambda x, body, weight: head(body(x), weight), body=backbone(), weight=floats(64, 30))
    assert not uses_tf32(model, IMAGE)
    assert "MATRIX_MULTIPLY" in layer_types(uses_tf32.converted)


def test_a_blur_has_nothing_to_gain(allow, uses_tf32):
    allow()
    assert not uses_tf32(nn.Conv2d(16, 16, 5, groups=16), IMAGE)
    assert uses_tf32(nn.Sequential(nn.Conv2d(16, 16, 5, groups=16), backbone()), IMAGE)


def test_a_linear_layer_spelled_as_a_convolution_is_still_a_matrix_product(allow, flags, monkeypatch):
    allow()
    monkeypatch.setattr(quirks, "CANNOT_PIN_LINEAR_LAYERS", True)
    model = Net(lambda x, body, head: head(body(x)), body=backbone(), head=nn.Linear(30, 8))
    converted = convert(model, IMAGE, fp16_mode=True, widen_sums=False, keep_float32=["head"])
    assert layer_types(converted).count("CONVOLUTION") == 2
    assert flags == [False]


def test_a_model_may_turn_it_off_for_itself(allow, uses_tf32):
    def forward(x, body):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return body(x)

    allow()
    assert not uses_tf32(Net(forward, body=backbone()), IMAGE)


def test_verify_goes_by_the_engine_and_not_by_the_present_flags(allow, uses_tf32):
    allow()
    model = as_module(backbone())
    assert uses_tf32(model, IMAGE)
    allow(False)
    assert torch2trt.verify(model, uses_tf32.converted)


@pytest.mark.rtx
def test_a_gpu_without_it_has_none(allow, uses_tf32):
    allow()
    assert not uses_tf32(backbone(), IMAGE, target="sm_75")


def test_a_recurrent_layer_may_use_it_as_cudnn_does(allow, uses_tf32):
    def forward(x, features, columns):
        return columns(features(x).amax(2).permute(2, 0, 1))[0]

    model = as_module(Net(forward, features=backbone(), columns=nn.LSTM(32, 32)))
    allow()
    assert uses_tf32(model, IMAGE)
    allow(False)
    assert_same(runner(uses_tf32.converted)(on_device(IMAGE)), model(on_device(IMAGE)).detach(), 4e-3)
