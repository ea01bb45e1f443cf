"""`torch.compile(model, backend="torch2trt")` gives eager's results, and the report says what ran where."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch2trt
from support import DEVICE, assert_same, checked_conversions, floats, refusal
from support.compiling import fresh_backend
from torch2trt import _trt
from torch2trt._build import building, engine_cache, timing_cache
from torch2trt._tools.dynamo import engines, part

pytestmark = [pytest.mark.backend, pytest.mark.filterwarnings("error:(?s).*(in PyTorch|No part of)")]


@pytest.fixture(autouse=True)
def compiling():
    with fresh_backend(), torch.no_grad():
        yield


@pytest.fixture
def conversions(monkeypatch):
    """The signature of each engine that has been made."""
    made, convert = [], engines.convert

    def recording(*arguments):
        engine = convert(*arguments)
        made.append(engine.signature)
        return engine

    monkeypatch.setattr(engines, "convert", recording)
    return made


def compiled(model, dynamic=False, **options):
    return torch.compile(model, backend="torch2trt", dynamic=dynamic, options=options)


def values(*shape):
    return floats(*shape).to(DEVICE)


def parts():
    return [each for graph in torch2trt.compile_report().graphs for each in graph]


def places():
    return [each.runs_in for each in parts()]


def reasons():
    return " ".join(each.reason for each in parts())


def assert_alike(fast, model, *inputs):
    assert_same(fast(*inputs), model(*inputs), 1e-5)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.scale = nn.BatchNorm1d(3), nn.Parameter(floats(3))
        self.to(DEVICE).eval()

    def forward(self, x):
        return self.norm(x).relu_() * self.scale


class Interrupted(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Scaled(), Scaled()

    def forward(self, x):
        y = self.first(x)
        odd = torch.lgamma(y.abs() + 1)
        return (self.second(odd) + y).max(1)


def test_what_converts_runs_in_engines_and_the_report_says_why_the_rest_does_not(conversions):
    model = Interrupted().eval()
    fast = compiled(model)
    for _ in range(3):
        assert_same(tuple(fast(x := values(4, 3))), tuple(model(x)), 1e-5)
    assert places() == ["engine", "pytorch", "engine"] and len(conversions) == 2
    first, odd, _ = parts()
    assert odd.operations == ("lgamma",) and "has no converter" in odd.reason and __file__ in odd.where
    assert first.engines == ("float32[4, 3]",) and "first.norm" in first.where and not first.calls_in_pytorch
    assert "PyTorch: lgamma" in str(torch2trt.compile_report())
    assert 'backend="torch2trt"' in refusal(model, x)


def test_dynamic_shapes_get_a_range_and_are_rebuilt_beyond_it(conversions):
    def model(x):
        y = torch.lgamma(x[:, 1:].abs() + 1)
        return (y + x[:, :-1]).reshape(x.shape[0], 1, -1)

    fast = compiled(model, dynamic=True)
    for batch, width, builds in (4, 7, 2), (8, 5, 2), (3, 13, 2), (9, 5, 4):
        assert_alike(fast, model, values(batch, width))
        assert len(conversions) == builds
    assert [len(each.engines) for each in parts()] == [1, 0, 1] and "..18, " in parts()[0].engines[0]


def test_numbers_that_change_are_followed(conversions):
    def model(x, count, scale):
        return x * scale + count

    fast, x = compiled(model, dynamic=True), values(3)
    for count, scale in (3, 0.5), (5, 0.5), (5, 1.5), (-2, 1.5):
        assert_alike(fast, model, x, count, scale)
    assert set(places()) == {"engine"} and len(conversions) <= 3


def test_a_range_stops_where_the_model_does():
    """On a GPU, running past the table would trip an assertion that no later test survives."""
    table = nn.Embedding(9, 1).to(DEVICE)

    def model(x):
        return F.avg_pool1d(x + table(torch.arange(x.shape[1], device=x.device)).t(), 4)

    fast = compiled(model, dynamic=True)
    for width in 6, 9, 5:
        assert_alike(fast, model, values(1, width))
    assert {each.engines for each in parts()} == {("float32[1, 4..9]",)}


def test_indices_that_cannot_be_made_up_stay_in_pytorch():
    def model(x, pairs):
        return x.relu()[pairs[:, 0], pairs[:, 1]]

    assert_alike(compiled(model), model, values(2, 9), torch.tensor([[0, 8], [1, 7]] * 4, device=DEVICE))
    assert places() == ["engine", "pytorch"] and "cannot be checked" in reasons()


def test_the_fused_paths_of_torchs_attention_convert():
    layer, attention = (
        nn.TransformerEncoderLayer(4, 2, 4, batch_first=True),
        nn.MultiheadAttention(4, 2, batch_first=True),
    )
    layer.to(DEVICE).eval(), attention.to(DEVICE).eval()

    def model(x):
        y = layer(x)
        return attention(y, y, y, need_weights=False)[0], attention(x, x, x)[1]

    assert_same(compiled(model)(x := values(2, 3, 4)), model(x), 1e-4)
    assert set(places()) == {"engine"}


def test_a_tensor_of_literals_does_not_split_an_engine():
    def model(x):
        return x.sin() * torch.tensor([1.0, 2.0, 3.0], device=x.device).add_(1)

    with torch.inference_mode():
        assert_alike(compiled(model), model, values(2, 3))
    assert places() == ["engine"]


def load(model):
    model.load_state_dict({name: x + 1 for name, x in model.state_dict().items()})


def train_for_a_step(model):
    model.norm.train()(values(4, 3))
    model.eval()


CHANGES = {
    "loaded": load,
    "through data": lambda model: model.scale.data[1].neg_(),
    "new data": lambda model: setattr(model.scale, "data", values(3)),
    "assigned": lambda model: model.load_state_dict(Scaled().state_dict(), assign=True),
    "statistics": train_for_a_step,
}


def test_changed_weights_are_noticed(conversions):
    model, x = Scaled(), values(4, 3)
    fast = compiled(model)
    assert_alike(fast, model, x)
    for number, change in enumerate(CHANGES.values(), 2):
        change(model)
        assert_alike(fast, model, x)
        assert_alike(fast, model, x)
        assert len(conversions) == number


def test_so_are_those_of_a_later_part(conversions):
    model, x = Interrupted().eval(), values(4, 3)
    fast = compiled(model)
    fast(x)
    for change in CHANGES.values():
        change(model.second)
        for is_rebuilt in True, False:
            conversions.clear()
            assert_same(tuple(fast(x)), tuple(model(x)), 1e-5)
            assert bool(conversions) == is_rebuilt


def test_whatever_is_replaced_in_a_model_is_noticed():
    class Holding(Scaled):
        def forward(self, x):
            return self.layers[0](super().forward(x)) * self.listed[0] + self.named["shift"] * self.gain

    model, x = Holding(), values(4, 3)
    model.layers, model.listed, model.named, model.gain = nn.Sequential(nn.Tanh()), [values(3)], {"shift": x[0] + 1}, 2
    fast = compiled(model)
    assert_alike(fast, model, x)
    for holder, key, new in [
        (model._modules, "norm", nn.Linear(3, 3).to(DEVICE).eval()),
        (model.layers, 0, nn.Sigmoid()),
        (model.listed, 0, values(3)),
        (model.named, "shift", values(3)),
        (vars(model), "gain", 3),
    ]:
        holder[key] = new
        assert_alike(fast, model, x)


def test_without_the_comparison_loaded_weights_are_still_noticed():
    model, x = Scaled(), values(4, 3)
    fast = compiled(model, compare_weights=False)
    fast(x)
    load(model)
    assert_alike(fast, model, x)


@pytest.mark.gpu
def test_the_callers_own_graph_follows_new_weights():
    model, x, graph = Scaled(), values(4, 3), torch.cuda.CUDAGraph()
    fast = compiled(model)
    fast(x)
    with pytest.warns(UserWarning, match="compare_weights"), torch.cuda.graph(graph):
        result = fast(x)
    model.scale.data.mul_(3)
    graph.replay()
    assert_same(result, model(x), 1e-5)


def test_a_part_runs_in_pytorch_while_its_weights_cannot_be_compared(monkeypatch):
    model, x = Scaled(), values(4, 3)
    fast = compiled(model)
    fast(x)
    monkeypatch.setattr(part.Weights, "are_out_of_sight", True)
    with pytest.warns(UserWarning, match="CUDA graph.*compare_weights"):
        assert_alike(fast, model, x)


def test_models_of_one_class_keep_their_own_engines(conversions):
    models = [(compiled(model), model) for model in (Scaled(), Scaled())]
    for fast, model in models * 2:
        assert_alike(fast, model, values(4, 3))
    assert len(conversions) == 2


def test_weights_that_keep_changing_end_in_pytorch(monkeypatch):
    monkeypatch.setattr(part, "MOST_REBUILDS", 0)
    model, x = Scaled(), values(4, 3)
    fast = compiled(model)
    fast(x)
    load(model)
    with pytest.warns(UserWarning, match="has been rebuilt"):
        assert_alike(fast, model, x)


def test_training_runs_in_pytorch_with_eagers_gradients_statistics_and_draws():
    model = nn.Sequential(Scaled(), nn.Dropout()).train()
    twin, x = copy.deepcopy(model), values(4, 3)
    with torch.enable_grad(), pytest.warns(UserWarning, match=r"torch\.no_grad"):
        for run in compiled(model), twin:
            torch.manual_seed(1)
            run(x).square().sum().backward()
    assert_same([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()], 0)
    assert_same(dict(model.state_dict()), dict(twin.state_dict()), 0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_mode_without_gradients_updates_and_draws_once(mode):
    model = nn.Sequential(Scaled(), nn.Dropout())
    twin, fast, x = copy.deepcopy(model), compiled(model), values(4, 3)
    for is_training in True, False, True:
        model.train(is_training), twin.train(is_training)
        with mode():
            results = [(torch.manual_seed(1), run(x))[1] for run in (fast, twin)]
        assert_same(*results, 1e-5)
    assert_same(dict(model.state_dict()), dict(twin.state_dict()), 0)
    assert "random" in reasons() and "in place" in reasons() and "engine" in places()


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", values(3))

    def forward(self, x):
        before = x * self.total
        x[0].neg_()
        self.total += before.sum(0)
        return before + x


def test_writes_to_inputs_and_buffers_happen_once_and_in_order(conversions):
    model = Accumulator()
    twin, fast = copy.deepcopy(model), compiled(model)
    counts = []
    for _ in range(4):
        x = values(2, 3)
        same = x.clone()
        assert_same([fast(x), x, model.total], [twin(same), same, twin.total], 1e-5)
        counts.append(len(conversions))
    assert counts[1] == counts[-1], "a buffer that changes becomes an input"


def test_results_share_memory_and_lie_in_it_as_in_eager():
    def model(x):
        y = x.t() * 2
        row = y[0]
        y += 1
        torch.lgamma(x.abs(), out=y.t())
        return y, row, x[1], row + 1

    x = values(2, 3)
    got, want = compiled(model)(x), model(x)
    assert_same(got, want, 1e-5)
    assert [y.stride() for y in got] == [y.stride() for y in want]
    assert got[0].data_ptr() == got[1].data_ptr() and got[2].data_ptr() == x[1].data_ptr()
    assert places()[0] == "engine"


def test_autocast_gives_eagers_dtypes():
    weight = values(3, 3)

    def model(x):
        return x.relu() @ weight

    fast, x = compiled(model), values(2, 3)
    assert_alike(fast, model, x)
    with torch.autocast(torch.device(DEVICE).type, torch.bfloat16):
        assert_same(fast(x), model(x), 2e-2)
    assert_alike(fast, model, x)
    assert places() == ["engine"] * 2


def test_cpu_tensors_stay_in_pytorch():
    model, x = Scaled().cpu(), floats(4, 3)
    with pytest.warns(UserWarning, match="not on a GPU"):
        assert_alike(compiled(model, reference=False), model, x)
    assert places() == ["pytorch"]


def test_inputs_beyond_an_engines_limits_run_in_pytorch():
    model, x = Scaled(), values(4, 3)
    fast = compiled(model)
    fast(x)
    x[0, 0] = torch.nan
    with pytest.warns(UserWarning, match="holds nan"):
        assert_alike(fast, model, x)
    assert_alike(fast, model, x)
    assert_alike(fast, model, values(4, 3))
    assert list(parts()[0].calls_in_pytorch.values()) == [2]


def test_so_do_float64_values_that_lie_too_close_together_for_float32():
    x = torch.randn(32, dtype=torch.float64, device=DEVICE)
    fast, close = compiled(lambda x: x - x[0]), 2.1 + x * 1e-10
    fast(x)
    with pytest.warns(UserWarning, match="digits of input_0"):
        assert torch.equal(fast(close), close - close[0])


def test_an_engine_that_differs_from_eager_is_not_used(plant):
    def model(x):
        return x.sin() + 1

    plant(torch.ops.aten.sin.default, lambda net, y: net.add(y, 1.0))
    with checked_conversions(), pytest.warns(UserWarning) as caught:
        assert_alike(compiled(model), model, values(4, 3))
    assert places() == ["pytorch"] and "differs from eager" in str(caught[-1].message)


def test_a_second_compilation_finds_its_engines_on_disk(monkeypatch, empty_cache):
    empty_cache("engines")
    monkeypatch.setattr(engine_cache, "MOST_BYTES", 1 << 30)
    if not _trt.times_kernels():  # TensorRT-RTX has no use for the caches, so it is made to take them
        monkeypatch.setattr(_trt, "times_kernels", lambda: True)
        monkeypatch.setattr(timing_cache, "setting", lambda config: config.flags)
        monkeypatch.setattr(building, "build", lambda *given, build=building.build: build(*given[:6]))
    model, x = Scaled(), values(4, 3)
    compiled(model)(x)
    monkeypatch.setattr(building, "build", None)
    with fresh_backend():
        assert_alike(compiled(model), model, x)
        assert places() == ["engine"]


def test_options_reach_the_conversion(conversions):
    model, x = nn.Sequential(nn.Linear(3, 3)).to(DEVICE), values(4, 3)
    assert_same(compiled(model, fp16_mode=True, widen_sums=False)(x), model(x), 1e-2)
    assert [signature.precision for signature in conversions] == ["half"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"fp16": True}}, "Did you mean fp16_mode"),
        ({"options": {"fp16_mode": "yes"}}, "must be True or False"),
        ({"options": {"max_shapes": [(4,)]}}, "mark_dynamic"),
        ({"options": {"int8_mode": True}}, "is for a whole model"),
        ({"mode": "max-autotune"}, "has no mode"),
    ],
)
def test_wrong_options_are_errors(arguments, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        torch.compile(lambda x: x + 1, backend="torch2trt", **arguments)(values(2))
