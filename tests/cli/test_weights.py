"""`--weights` gives the model that the file means, or says why it cannot."""

import copy
import re
import shlex

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from support import assert_same, floats
from torch2trt._cli import models, pickled
from torch2trt._cli.outcome import Failure
from torch2trt._cli.parser import parse


class Leaky(nn.Module):
    def __init__(self, slope=0.01, width=4, flips=False):
        super().__init__()
        self.head, self.norm, self.slope, self.flips = nn.Linear(3, width), nn.BatchNorm1d(width), slope, flips
        self.register_buffer("order", torch.arange(width))
        self.register_buffer("gain", torch.ones(()), persistent=False)

    def forward(self, x):
        y = nn.functional.leaky_relu(self.norm(self.head(x)), self.slope)[:, self.order] * self.gain
        return y.flip(1) if self.flips else y


class Sized(Leaky):
    def __init__(self, width):
        super().__init__(width=width)


def make():
    return Leaky()


def doubled(module, inputs, result):
    return result * 2


@pytest.fixture
def loaded(tmp_path):
    def load(saved, *words, name="Leaky", spoil=bytes):
        torch.save(saved, path := tmp_path / "w.pth")
        path.write_bytes(spoil(path.read_bytes()))
        line = ["convert", f"{__name__}:{name}", "-o", "unused.pth", "--weights", str(path), *words]
        return models.load(parse(line)).cpu()

    return load


def assert_computes_like(model, wanted):
    x = floats(5, 3)
    with torch.no_grad():
        assert_same(model(x), wanted.eval()(x), 0)


def prefixed(prefix, model):
    return {prefix + key: value for key, value in model.state_dict().items()}


CHANGES = {
    "slope is 0.5": lambda model: setattr(model, "slope", 0.5),
    "norm.eps is 0.5": lambda model: setattr(model.norm, "eps", 0.5),
    "gain is tensor": lambda model: model.gain.fill_(3),
    "norm is Tanh": lambda model: setattr(model, "norm", nn.Tanh()),
    "head._forward_hooks": lambda model: model.head.register_forward_hook(doubled),
}


@pytest.mark.parametrize("difference", CHANGES)
def test_a_whole_model_keeps_what_is_not_in_its_state_dict(difference, loaded):
    CHANGES[difference](model := Leaky())
    for saved in (model, {"model": model, "epoch": 3}, AveragedModel(model)):
        assert_computes_like(loaded(saved, "--allow-pickle"), model)
    with pytest.raises(Failure, match=rf"(?s){difference}.*name it as {__name__}:Leaky"):
        loaded(model, "--allow-pickle", name="make")


def test_a_whole_model_beside_arguments(loaded):
    model = Leaky(slope=0.5)
    assert_computes_like(loaded(model, "--allow-pickle", "--model-arg", "slope=0.5"), model)
    with pytest.raises(Failure, match=r"slope is 0\.5 in the file, and 0\.2 here"):
        loaded(model, "--allow-pickle", "--model-arg", "slope=0.2")
    with pytest.raises(Failure, match="the class is Sized in the file, and Leaky here"):
        loaded(Sized(4), "--allow-pickle")
    assert_computes_like(loaded(sized := Sized(7), "--allow-pickle", name="Sized"), sized)


def test_a_whole_model_that_was_saved_in_half_takes_the_named_ones_dtype(loaded):
    model = Leaky().half()
    assert_computes_like(loaded(model, "--allow-pickle"), model.float())


@pytest.mark.parametrize(
    "make", [lambda: nn.LSTM(2, 2), lambda: nn.TransformerEncoderLayer(4, 2, 4), lambda: nn.Upsample(scale_factor=2)]
)
def test_other_weights_are_no_difference(make):
    assert pickled.first_difference(copy.deepcopy(make()), make()) is None


LAYOUTS = {
    ("model", "ema"): lambda a, b: {"model": a.state_dict(), "ema": b.state_dict(), "updates": 9},
    ("state_dict", "state_dict_ema"): lambda a, b: {"state_dict": a.state_dict(), "state_dict_ema": b.state_dict()},
    ("model", "model_ema"): lambda a, b: {"model": a.state_dict(), "model_ema": AveragedModel(b).state_dict()},
    ("model", "ema.module"): lambda a, b: {"model": a.state_dict(), "ema": {"module": b.state_dict(), "updates": 9}},
    ("params", "params_ema"): lambda a, b: {"params": a.state_dict(), "params_ema": b.state_dict()},
    ("state_dict", "model"): lambda a, b: {"state_dict": a.state_dict(), "model": b.state_dict()},
    ("net", "teacher"): lambda a, b: {"net": a, "teacher": b},
    ("model", "callbacks.1.best"): lambda a, b: {"model": a.state_dict(), "callbacks": [3, {"best": b.state_dict()}]},
    ("state_dict.net", "state_dict.ema"): lambda a, b: {"state_dict": {**prefixed("net.", a), **prefixed("ema.", b)}},
    ("-a $(b); 'c'.d", "ema"): lambda a, b: {"-a $(b); 'c'.d": a.state_dict(), "ema": b.state_dict()},
}


@pytest.mark.parametrize("keys", LAYOUTS, ids=" or ".join)
def test_several_sets_of_weights_are_named_and_can_be_chosen(keys, loaded):
    pair = Leaky(), Leaky()
    saved = LAYOUTS[keys](*pair)
    with pytest.raises(Failure, match=re.escape(f"several sets of weights: {', '.join(keys)}.")) as caught:
        loaded(saved, "--allow-pickle")
    advised = shlex.split(str(caught.value).partition("as in ")[2][:-1])
    assert_computes_like(loaded(saved, "--allow-pickle", *advised), pair[0])
    assert_computes_like(loaded(saved, "--allow-pickle", "--weights-key", keys[1]), pair[1])
    with pytest.raises(Failure, match="nothing under --weights-key best"):
        loaded(saved, "--allow-pickle", "--weights-key", "best")


def test_an_average_in_a_form_of_its_own_is_not_passed_over(loaded):
    model = Leaky()
    saved = {"model": model.state_dict(), "ema": {"decay": 0.9, "shadow_params": [p.data for p in model.parameters()]}}
    with pytest.raises(Failure, match=r"several sets of weights: model, ema\."):
        loaded(saved)
    assert_computes_like(loaded(saved, "--weights-key", "model"), model)


def test_an_average_that_the_optimiser_keeps_is_not_passed_over(loaded):
    model = Leaky()
    saved = {"state_dict": model.state_dict(), "optimizer_states": [{"ema": tuple(Leaky().state_dict().values())}]}
    with pytest.raises(Failure, match=r"several sets of weights: state_dict, optimizer_states\.0\.ema\."):
        loaded(saved)
    assert_computes_like(loaded(saved, "--weights-key", "state_dict"), model)


def test_what_leaves_no_doubt(loaded):
    model = Leaky()
    moments = {"exp_avg": Leaky().state_dict()}
    others = {"critic": Leaky(width=9).state_dict(), "optimizer": moments, "loss_ema": torch.ones(()), "ema": None}
    saved = {"model": model.state_dict(), "model_ema": copy.deepcopy(model).state_dict(), **others}
    assert_computes_like(loaded(saved), model)
    with pytest.raises(Failure, match="pass --weights-key ema"):
        loaded({"model": None, "ema": model.state_dict()})


def test_several_sets_for_a_lazy_model(loaded):
    saved = {"model": nn.Linear(2, 3).state_dict(), "teacher": nn.Linear(2, 3).state_dict()}
    with pytest.raises(Failure, match="several sets of weights: model, teacher"):
        loaded(saved, "--model-arg", "out_features=3", name="nn.LazyLinear")


def test_a_checkpoint_that_holds_itself(loaded):
    saved = {}
    saved["model"] = saved
    with pytest.raises(Failure, match="no state dict"):
        loaded(saved, "--allow-pickle")


def test_recorded_arguments_are_not_replaced_by_defaults(loaded):
    model = Leaky(slope=0.5)
    saved = {"state_dict": model.state_dict(), "hyper_parameters": {"slope": 0.5, "width": 4, "lr": 0.1}}
    with pytest.raises(Failure, match=r"--model-arg slope=0\.5"):
        loaded(saved)
    assert_computes_like(loaded(saved, "--model-arg", "slope=0.5"), model)


def test_a_flag_for_the_model_is_no_string(loaded):
    state = Leaky().state_dict()
    assert loaded(state, "--model-arg", "flips=FALSE").flips is False
    with pytest.raises(Failure, match="flips must be True or False"):
        loaded(state, "--model-arg", "flips=no")


def test_a_flipped_bit(loaded):
    state = Leaky().state_dict()
    weight = state["head.weight"].numpy().tobytes()
    for words in ([], ["--allow-pickle"]):
        with pytest.raises(Failure, match=r"w\.pth is damaged.*CRC"):
            loaded(state, *words, spoil=lambda data: data.replace(weight, bytes([weight[0] ^ 1]) + weight[1:]))
    attributes = re.compile(rb"(PK\x01\x02.{34})\0(.{7}\w+/data/0)", re.DOTALL)
    with pytest.raises(Failure, match="marked as a folder"):
        loaded(state, spoil=lambda data: attributes.sub(b"\\1\x10\\2", data))
    with pytest.raises(Failure, match="damaged or truncated"):
        loaded(state, spoil=lambda data: data[:-99])


@pytest.mark.skipif(not hasattr(torch.serialization, "set_crc32_options"), reason="this torch always writes checksums")
def test_a_file_that_was_saved_without_checksums(loaded):
    torch.serialization.set_crc32_options(False)
    try:
        assert_computes_like(loaded((model := Leaky()).state_dict()), model)
    finally:
        torch.serialization.set_crc32_options(True)


@pytest.mark.parametrize(
    "key, value",
    [
        *[("head.bias", torch.ones(4, dtype=dtype)) for dtype in (torch.int64, torch.int8, torch.bool, torch.cfloat)],
        ("norm.running_var", torch.ones(4, dtype=torch.uint8)),
        ("head.bias", torch.full((4,), 1e300, dtype=torch.float64)),
        ("order", torch.tensor([0, 1, 2, 2.5])),
    ],
)
def test_weights_of_a_dtype_that_loses_their_values(key, value, loaded):
    with pytest.raises(Failure, match=rf"{key} is \w+ in the file and \w+ in the model"):
        loaded({**Leaky().state_dict(), key: value})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_weights_in_another_float_dtype(dtype, loaded):
    model = Leaky().to(dtype)
    model.norm.num_batches_tracked += 10**6
    assert_computes_like(loaded({key: value.to(dtype) for key, value in model.state_dict().items()}), model.float())
