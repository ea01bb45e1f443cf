import math

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import torch2trt
from support import (
    DEVICE,
    Net,
    as_module,
    assert_matches_eager,
    assert_points_at,
    assert_same,
    computes_in_half,
    convert,
    floats,
    layer_types,
    needs_half,
    on_device,
    refusal,
    runner,
)
from torch2trt._capture.tracing.replacements import recurrent
from torch2trt._driver.opening import opened
from torch2trt._driver.precautions import with_precautions
from torch2trt._ir.options import Options

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")

LAYERS = {
    "lstm": lambda **options: nn.LSTM(3, 4, **options),
    "projected": lambda **options: nn.LSTM(3, 4, proj_size=2, **options),
    "gru": lambda **options: nn.GRU(3, 4, **options),
    "tanh": lambda **options: nn.RNN(3, 4, **options),
    "relu": lambda **options: nn.RNN(3, 4, nonlinearity="relu", **options),
}
LENGTHS = torch.tensor([2, 5, 1, 3])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def between(smallest, largest):
    also = [[floats(*shape) for shape in shapes] for shapes in (smallest, largest)]
    return {"min_shapes": smallest, "max_shapes": largest, "also": also}


def state_dtypes(converted):
    kinds = zip(layer_types(converted), map(converted.network.get_layer, range(converted.network.num_layers)))
    return [layer.get_output(0).dtype for kind, layer in kinds if kind == "RECURRENCE"]


def assert_matches(model, *inputs, also=(), **options):
    """Converts on the inputs themselves, for models that all-ones inputs would not show."""
    model = as_module(model)
    run = runner(convert(model, *inputs, **options))
    for arguments in on_device([inputs, *also]):
        with torch.no_grad():
            want = model(*arguments)
        assert_same(on_device(run(*arguments)), on_device(want), 1e-5)
    return run


@pytest.mark.parametrize("kind", ["projected", "tanh", "relu"])
def test_fixed_shapes(kind):
    def forward(x, plain, deep):
        return plain(x[:, 0]), deep(x)

    model = Net(forward, plain=LAYERS[kind](bias=False), deep=LAYERS[kind](num_layers=2, bidirectional=True))
    assert_matches_eager(model, floats(5, 2, 3))


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_dynamic_batch_and_length_with_states_passed_in(kind):
    def forward(x, state, layer):
        return layer(x, (state, -state) if layer.mode == "LSTM" else state)

    model = Net(forward, layer=LAYERS[kind](num_layers=2, bidirectional=True, batch_first=True))
    assert_matches_eager(
        model, floats(2, 5, 3), floats(4, 2, 4), **between([(1, 1, 3), (4, 1, 4)], [(3, 9, 3), (4, 3, 4)])
    )


def test_projections_with_dynamic_shapes():
    model = Net(lambda x, h, c, layer: layer(x, (h, c)), layer=LAYERS["projected"](bidirectional=True))
    shapes = between([(1, 1, 3), (2, 1, 2), (2, 1, 4)], [(9, 3, 3), (2, 3, 2), (2, 3, 4)])
    assert_matches_eager(model, floats(5, 2, 3), floats(2, 2, 2), floats(2, 2, 4), **shapes)


def test_projections_of_packed_sequences_start_from_the_given_state():
    def forward(x, lengths, layer):
        return layer(pack_padded_sequence(x, lengths.cpu()), (x[:1, :, :2].repeat(2, 1, 1), x.new_ones(2, 3, 4)))[1]

    model, lengths = Net(forward, layer=LAYERS["projected"](bidirectional=True)), torch.tensor([4, 2, 1])
    shapes = {"min_shapes": [(4, 3, 3), (3,)], "max_shapes": [(6, 3, 3), (3,)]}
    assert_matches(model, floats(5, 3, 3), lengths, also=[[floats(6, 3, 3), lengths + 2]], **shapes)


def test_the_network_does_not_grow_with_the_length():
    short, long = (layer_types(convert(nn.GRU(3, 4), floats(length, 2, 3))) for length in (3, 40))
    assert short == long
    assert short.count("TRIP_LIMIT") == 1


def test_a_long_sequence_is_not_taken_for_an_unrolled_loop(monkeypatch):
    monkeypatch.setattr("torch2trt._capture.rehearsal.runs.MOST_OPS", 50)
    assert_matches_eager(nn.GRU(3, 4), floats(60, 1, 3))


def test_long_sums_in_a_loop_are_widened():
    model, x = nn.GRU(2, 512), floats(3, 2, 2)
    with opened(as_module(model), on_device([x]), Options(fp16_mode=True, widen_sums=True), builds=False) as request:
        assert with_precautions(request).to_widen


@pytest.mark.filterwarnings("ignore:RNN module weights are not part of single contiguous chunk")
def test_weights_that_are_computed():
    layer = nn.utils.parametrize.register_parametrization(nn.GRU(3, 4), "weight_hh_l0", nn.Tanh())

    def forward(x, weight, layer):
        start = x.new_zeros(1, 2, 4)
        return layer(x), torch.rnn_tanh(
            x, start, [weight[:, :3].contiguous(), weight], False, 1, 0.0, False, False, False
        )

    assert_matches_eager(Net(forward, layer=layer), floats(5, 2, 3), floats(4, 4) / 4)


def test_a_mask_may_pick_the_sequences_or_the_steps():
    def forward(x, by_row, by_step):
        rows = x[x[:, 0, 0] > 0]
        return by_row(rows), by_step(rows)

    model = Net(forward, by_row=nn.GRU(3, 4, batch_first=True), by_step=nn.LSTM(3, 4, bidirectional=True))
    x = floats(6, 2, 3)
    x[:, 0, 0] = torch.tensor([1, -1, 1, 1, -1, 1])
    assert_matches(model, x, also=[[-x], [x.abs()]])


def test_capture_leaves_the_weights_where_they_are(monkeypatch):
    model = as_module(Net(lambda x, layer: layer.flatten_parameters() or layer(x), layer=nn.RNN(3, 4)))
    x, calls = on_device(floats(2, 1, 3)), []
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", lambda layer: calls.append(layer))
    assert torch2trt.check(model, [x])
    assert not calls
    model(x)
    assert calls
    monkeypatch.undo()
    assert_matches(model, x)


def test_cells():
    def forward(x, lstm, gru, plain):
        return lstm(x, lstm(x)), gru(x, gru(x)), plain(x, plain(x)), lstm(x[0])

    model = Net(forward, lstm=nn.LSTMCell(3, 4), gru=nn.GRUCell(3, 4), plain=nn.RNNCell(3, 4, bias=False))
    assert_matches_eager(model, floats(2, 3), **between([(1, 3)], [(5, 3)]))


class Reader(nn.Module):
    """A CRNN: it reads a line of text from an image of any width."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, (4, 1))
        )
        self.columns = nn.LSTM(8, 8, bidirectional=True)
        self.letters = nn.Linear(16, 11)

    def forward(self, image):
        return self.letters(self.columns(self.features(image).squeeze(2).permute(2, 0, 1))[0]).log_softmax(2)


def test_a_text_reader():
    assert_matches_eager(Reader(), floats(2, 1, 8, 12), **between([(1, 1, 8, 2)], [(3, 1, 8, 40)]))


def test_a_text_reader_under_fp16_mode():
    converted = assert_matches_eager(Reader(), floats(2, 1, 8, 12), fp16_mode=True, widen_sums=False, tolerance=4e-3)
    assert "precision: half" in repr(converted)


@needs_half
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_layer_in_half_stays_in_half(kind):
    converted = assert_matches_eager(
        LAYERS[kind](bidirectional=kind == "lstm").half(), floats(5, 2, 3).half(), tolerance=4e-3
    )
    assert computes_in_half(converted.network)


def test_gates_that_half_cannot_hold_are_computed_in_float32():
    layer = nn.RNN(3, 4)
    layer.weight_hh_l0.data = torch.tensor([5e4, 5e4, -5e4, -4e4]).repeat(4, 1)
    layer.bias_ih_l0.data.fill_(30)
    converted = assert_matches_eager(Net(lambda x, layer: layer(x)[0], layer=layer), floats(5, 2, 3), fp16_mode=True)
    assert state_dtypes(converted) == [torch2trt.trt.float32]


@pytest.mark.parametrize("kind", ["lstm", "gru", "tanh", "relu"])
def test_a_long_memory_stays_in_float32_though_the_sample_is_short(kind):
    layer = LAYERS[kind]()
    if kind in ("lstm", "gru"):
        layer.bias_hh_l0.data[:4], layer.bias_hh_l0.data[4:8] = -9, 9  # half rounds the second gate to 1
    else:
        layer.weight_hh_l0.data, layer.bias_hh_l0.data = 0.9997 * torch.eye(4), 1e-4 - layer.bias_ih_l0.data
        layer.weight_ih_l0.data *= 1e-4
    shapes = {"min_shapes": [(1, 1, 3)], "max_shapes": [(600, 1, 3)]}
    assert_matches(layer, floats(4, 1, 3), also=[[floats(600, 1, 3)]], fp16_mode=True, widen_sums=False, **shapes)


def test_a_short_memory_stays_in_half_at_any_length():
    shapes = {"min_shapes": [(1, 1, 3)], "max_shapes": [(100_000, 1, 3)]}
    converted = convert(LAYERS["gru"](), floats(4, 1, 3), fp16_mode=True, widen_sums=False, **shapes)
    assert state_dtypes(converted) == [torch2trt.trt.float16]


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_state_that_outgrows_half_only_on_long_sequences(is_packed):
    def forward(x, lengths, layer):
        return layer(pack_padded_sequence(x, lengths.cpu()) if is_packed else x)[1] * 1e-9

    layer = nn.RNN(3, 4, nonlinearity="relu", bias=False)
    layer.weight_hh_l0.data, layer.weight_ih_l0.data = 2 * torch.eye(4), torch.full((4, 3), 0.25)
    long = torch.ones(30, 1, 3), torch.tensor([30])
    shapes = {"min_shapes": [(3, 1, 3), (1,)], "max_shapes": [(30, 1, 3), (1,)]}
    assert_matches(Net(forward, layer=layer), floats(3, 1, 3), torch.tensor([3]), also=[long], fp16_mode=True, **shapes)


on_the_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="CPU autocast leaves CUDA tensors alone")


@on_the_cpu
@pytest.mark.parametrize("kind", ["lstm", "gru", "tanh"])
def test_cpu_autocast(kind):
    def forward(x, linear, layer):
        with torch.autocast("cpu"):
            return layer(linear(x) if kind == "gru" else x)

    model, x = Net(forward, linear=nn.Linear(3, 3), layer=LAYERS[kind]()), floats(5, 2, 3)
    try:
        with torch.no_grad():
            model(x)
    except RuntimeError:
        pytest.skip("oneDNN has no bfloat16 on this CPU")
    assert_matches_eager(model, x, tolerance=2**-5)


@on_the_cpu
def test_dtypes_that_cpu_autocast_mixes_are_refused_with_a_step_that_works():
    def forward(x, layer, is_cast=True):
        with torch.autocast("cpu"), torch.autocast("cpu", enabled=is_cast):
            return layer(x)[0]

    layer, x = LAYERS["gru"](), floats(5, 2, 3)
    message = refusal(Net(forward, layer=layer), x)
    assert 'torch.autocast("cpu", enabled=False)' in message
    assert_points_at(message, "layer(x)")
    assert_matches_eager(Net(lambda x, layer: forward(x, layer, False), layer=layer), x)


def test_nan_is_carried_if_the_sample_has_it_and_refused_otherwise():
    model, x = Net(lambda x, gru, relu: [gru(x), relu(x)], gru=LAYERS["gru"](), relu=LAYERS["relu"]()), floats(4, 2, 3)
    spoilt = x.clone()
    spoilt[2, 1, 0] = math.nan
    with pytest.raises(ValueError, match="holds nan"):
        runner(convert(model, x))(on_device(spoilt))
    assert_matches(Net(lambda x, gru: gru(x), gru=model.gru), spoilt, also=[[x], [spoilt.flip(0)]])


def test_dropout_between_layers_is_refused_in_training():
    model = as_module(Net(lambda x, layer: layer(x)[0], layer=nn.GRU(3, 4, num_layers=2, dropout=0.5))).train()
    assert "draws random numbers" in str(torch2trt.check(model, on_device([floats(5, 2, 3)])))


def over_packed(x, lengths, layer):
    packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
    y, last = layer(packed)
    return pad_packed_sequence(y, batch_first=True, padding_value=-7.0, total_length=x.shape[1]), last


def test_packed_sequences_of_any_number_and_length():
    model = Net(over_packed, layer=nn.GRU(3, 4, bidirectional=True))
    also = [[floats(1, 1, 3), torch.tensor([1])], [floats(5, 7, 3), torch.tensor([3, 6, 6, 1, 2])]]
    shapes = {"min_shapes": [(1, 1, 3), (1,)], "max_shapes": [(5, 7, 3), (5,)]}
    assert_matches(model, floats(4, 5, 3), LENGTHS, also=also, **shapes)


def test_packed_rows_can_be_worked_on_and_padded_to_the_longest():
    def forward(x, lengths, state, first, second):
        packed = first(pack_padded_sequence(x, lengths.cpu()), state)[0]
        doubled = second(PackedSequence(packed.data * 2, packed.batch_sizes))[0]
        doubled.data.relu_()
        return packed.data, packed.batch_sizes, pad_packed_sequence(doubled)[0]

    model, state = Net(forward, first=nn.GRU(3, 4), second=nn.LSTM(4, 2, bidirectional=True)), floats(1, 3, 4)
    also = [[floats(5, 3, 3), torch.tensor(lengths), state] for lengths in ([3, 3, 1], [1, 1, 1])]
    assert_matches(model, floats(5, 3, 3), torch.tensor([5, 4, 2]), state, also=also)


@pytest.mark.filterwarnings("ignore")
def test_packed_sequences_in_a_trace():
    inputs = floats(4, 5, 3), LENGTHS
    traced = torch.jit.trace(as_module(Net(over_packed, layer=LAYERS["gru"]())), on_device(inputs))
    assert_matches(traced, *inputs, also=[[floats(4, 5, 3), torch.tensor([4, 4, 1, 2])]])


def test_lengths_in_a_list():
    def forward(x, layer):
        y = layer(pack_padded_sequence(x, [2, 4, 1], enforce_sorted=False))[0]
        return pad_packed_sequence(y)[0], pad_packed_sequence(y, total_length=7)[0]

    assert_matches_eager(Net(forward, layer=nn.LSTM(3, 4, bidirectional=True)), floats(5, 3, 3))


def test_lengths_that_eager_cannot_pack_fail_the_call():
    model = Net(lambda x, lengths, layer: layer(pack_padded_sequence(x, lengths.cpu()))[1], layer=nn.GRU(3, 4))
    x = floats(5, 3, 3)
    run = assert_matches(model, x, torch.tensor([5, 4, 2]))
    for lengths, reason in ([3, 2, 0], "length is 0"), ([6, 2, 1], "more than"), ([2, 3, 1], "falling order"):
        with pytest.raises(ValueError, match=reason) as caught:
            run(*on_device([x, torch.tensor(lengths)]))
        assert_points_at(str(caught.value), "pack_padded_sequence")


def test_batch_sizes_that_are_an_input_are_refused():
    model = Net(lambda rows, sizes, layer: layer(PackedSequence(rows, sizes.cpu()))[1], layer=nn.GRU(3, 4))
    assert_points_at(refusal(model, floats(4, 3), torch.tensor([2, 2])), "PackedSequence")


SAVED = {
    "traced": lambda model, x: torch.jit.trace(model, x),
    "scripted": lambda model, x: torch.jit.script(model),
    "exported": lambda model, x: torch.export.export(model, (x,)).module(),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", SAVED)
def test_saved_programs(how):
    model, x = as_module(Reader()), on_device(floats(2, 1, 8, 12))
    shapes = {} if how != "traced" else {"min_shapes": [(1, 1, 8, 2)], "max_shapes": [(3, 1, 8, 40)]}
    run = runner(torch2trt.torch2trt(SAVED[how](model, x), [x], plugins=False, **shapes))
    other = on_device(floats(*shapes.get("max_shapes", [x.shape])[0]))
    assert_same(run(other), model(other).detach(), 1e-5)


def test_a_gate_near_one_does_not_stop_a_cell_that_keeps_its_state():
    class Remembering(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.GRUCell(4, 8)
            self.cell.bias_hh.data[8:16] = 10
            self.register_buffer("hidden", torch.zeros(1, 8))

        def forward(self, x):
            self.hidden = self.cell(x, self.hidden)
            return self.hidden

    model, x = as_module(Remembering()), on_device(floats(1, 4))
    run = runner(convert(model, x, fp16_mode=True))
    for _ in range(10):
        got, want = run(x), model(x).detach()
    assert (got - want).abs().max() <= 0.02 * want.abs().max()


def remembering(layer):
    """Its gates are near 1, or for an LSTM near 1 and 0."""
    bias = next(weight for name, weight in layer.named_parameters() if name.startswith("bias_hh")).data
    bias[:4], bias[4:8] = -10, 10
    return as_module(layer)


def assert_near(got, want):
    assert (got - want).abs().max() <= 0.02 * want.abs().max()


@pytest.mark.parametrize(
    "kind",
    [nn.GRUCell, nn.GRU, pytest.param(nn.GRUCell, id="half", marks=pytest.mark.gpu)],
    ids=["cell", "layer", None],
)
def test_a_gate_near_one_does_not_stop_a_state_that_the_caller_carries(kind, request):
    dtype = torch.float16 if "half" in request.node.name else torch.float32
    model, x = remembering(kind(3, 4)).to(dtype), on_device(floats(1, 3).to(dtype))
    got = want = x.new_zeros(1, 4)
    run = runner(convert(model, x, got, fp16_mode=True, widen_sums=False))
    for _ in range(5):
        got, want = (y[1] if kind is nn.GRU else y for y in (run(x, got), model(x, want)))
    assert_near(got, want)


def test_a_gate_near_one_does_not_stop_a_state_that_is_part_of_an_input():
    model = as_module(Net(lambda both, cell: cell(*both.split([3, 4], 1)), cell=remembering(nn.GRUCell(3, 4))))
    both = on_device(torch.cat([floats(1, 3), torch.zeros(1, 4)], 1))
    assert_near(runner(convert(model, both, fp16_mode=True, widen_sums=False))(both), model(both))


def test_a_gate_near_one_does_not_stop_an_unrolled_cell():
    def forward(x, cell):
        hidden = None
        for step in x:
            hidden = cell(step, hidden)
        return hidden

    model, x = as_module(Net(forward, cell=remembering(nn.GRUCell(3, 4)))), on_device(floats(10, 1, 3))
    assert_near(runner(convert(model, x, fp16_mode=True, widen_sums=False))(x), model(x))


@needs_half
def test_a_long_memory_leaves_half_precision_where_eager_rounds_only_its_states():
    model, x = remembering(nn.GRU(3, 4)).half(), on_device(floats(20, 1, 3).half())
    with opened(model, [x], Options()) as request:
        assert with_precautions(request).safeguards.beyond_half


@pytest.mark.parametrize(("gain", "is_right"), [(1, True), (1.01, False)])
def test_a_replay_may_differ_from_a_fused_kernel_only_by_rounding(gain, is_right, monkeypatch):
    def gru_step(given, own, hidden):
        keep, fresh = (own[1] + given[1]).sigmoid(), (given[2] + own[2] * (own[0] + given[0]).sigmoid()).tanh()
        return (hidden * keep + (1 - keep) * fresh) * gain

    monkeypatch.setattr(recurrent, "gru_step", gru_step)
    inputs = on_device([floats(8, 3), torch.zeros(8, 4)])
    assert bool(torch2trt.check(remembering(nn.GRUCell(3, 4)), inputs)) == is_right
