"""Models that keep tensors from call to call. Each must follow eager over several calls, or be refused at its line."""

import copy
from collections import deque, namedtuple
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch2trt
from support import (
    DEVICE,
    as_module,
    assert_points_at,
    assert_same,
    checked_conversions,
    convert,
    floats,
    needs_half,
    on_device,
    refusal,
    runner,
)
from support.stepping import evaluated_calls
from torch2trt._build.int8.steps import Steps
from torch2trt._driver.opening import opened
from torch2trt._tools.entrance import options_for

X = floats(2, 3)
Pair = namedtuple("Pair", "first second")


def zeros(*shape, **options):
    return torch.zeros(shape or (2, 3), device=DEVICE, **options)


class Keeper(nn.Module):
    def __init__(self, step, **attributes):
        super().__init__()
        self.step = step
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.step(self, x)


class Cache(nn.Module):
    def __init__(self, length=4):
        super().__init__()
        self.key = nn.Linear(3, 3)
        self.register_buffer("keys", torch.zeros(length, 3))
        self.register_buffer("position", torch.zeros(1, dtype=torch.int64))

    def forward(self, token):
        self.keys.index_copy_(0, self.position, self.key(token))
        is_filled = torch.arange(len(self.keys), device=token.device) <= self.position
        self.position += 1
        return (token @ self.keys.T).masked_fill(~is_filled, -1e4).softmax(-1) @ self.keys


def assert_follows_eager(model, calls, tolerance=1e-5, **options):
    model = as_module(model)
    twin = copy.deepcopy(model)
    with checked_conversions():
        converted = convert(model, calls[0], **options)
    run = runner(converted)
    with torch.no_grad():
        for x in on_device(calls):
            want = twin(x.clone())
            assert_same(run(x), want, tolerance)
            assert_same(model(x.clone()), want, 0)  # the conversion has left it as it was
    return converted


def test_every_way_of_keeping_a_tensor_converts():
    def step(self, x):
        self.total += x
        self.halves[0].mul_(0.5).add_(x[0])
        self.halves[1].data.sub_(x[1])
        self.count = self.count + 1
        before, self.previous = self.previous, x
        self.pair = Pair(self.pair.second + x, self.pair.first)
        self.frames.append(x * 2)
        self.line = [*self.line[1:], x]
        self.named["low"] = torch.minimum(self.named["low"], x)
        self.box = SimpleNamespace(has_seen=self.box.has_seen | (x > 1))
        self.late, self.early = self.early, x + 1
        self.recurrent = (self.recurrent[0].tanh() + x,)
        self.front, self.back = self.back, self.front.add_(x)
        self.last_input = x  # which nothing reads
        kept = [self.alias / self.count, before, *self.pair, self.frames[0], self.line[0], self.named["low"]]
        return [
            *kept,
            self.box.has_seen,
            self.late * 1,
            self.back * 1,
            self.recurrent[0] + self.start[0],
            torch.stack(self.halves),
        ]

    total, start = zeros(), (zeros() + 1,)
    model = Keeper(step, total=total, alias=total, halves=list(zeros().unbind()), count=torch.tensor(0))
    vars(model).update(front=zeros(), back=zeros())
    vars(model).update(previous=zeros(), pair=Pair(zeros(), zeros() + 1), frames=deque([zeros()] * 3, 3))
    vars(model).update(line=[zeros(), zeros(), zeros()], named={"low": zeros() + torch.inf}, early=zeros(), late=None)
    vars(model).update(box=SimpleNamespace(has_seen=zeros(dtype=torch.bool)), start=start, recurrent=start)
    converted = assert_follows_eager(model, [floats(2, 3) for _ in range(5)])
    assert set(converted.get_state()) == {
        *("total", "halves.0", "halves.1", "count", "previous", "pair.0", "pair.1", "named.low", "box.has_seen"),
        *("frames.0", "frames.1", "frames.2", "line.0", "line.1", "line.2", "early", "recurrent.0"),
        *("front", "back"),
    }


def test_a_tensor_that_is_only_handed_on_is_state_too():
    def step(self, x):
        result = x - self.third
        self.first, self.second, self.third = x, self.first, self.second
        return result

    model = Keeper(step, **dict.fromkeys(["first", "second", "third"], zeros()))
    assert_follows_eager(model, [floats(2, 3) for _ in range(5)])


def keeps_its_input(self, x):
    result, self.a = x - self.a, x
    return result


def returns_its_state(self, x):
    self.a = self.a / 2 + x
    return self.a


@pytest.mark.parametrize("step", [keeps_its_input, returns_its_state])
def test_the_callers_writes_reach_the_state_as_in_eager(step):
    def results(run):
        buffer = zeros()
        with torch.inference_mode():
            return [run(buffer.copy_(X * n)).mul_(3).clone() for n in range(1, 4)]

    model = as_module(Keeper(step, a=zeros()))
    assert_same(results(runner(convert(model, X))), results(model), 1e-6)


def keeps_a_row(self, x):
    result, self.row = x - self.row, x[0]
    return result


def keeps_two_frames(self, x):
    result, self.a, self.b = x - self.b, x, self.a
    return result


def keeps_a_key_frame(self, x):
    result = x - self.a
    if x.mean() > 50:
        self.a = x
    return result


@pytest.mark.backend
@pytest.mark.parametrize(("step", "later"), [(keeps_a_row, 0), (keeps_two_frames, 1), (keeps_a_key_frame, 3)])
def test_a_write_that_the_state_cannot_follow_fails_the_call(step, later):
    model = as_module(Keeper(step, a=zeros(), b=zeros(), row=zeros(3)))
    converted, frame = convert(model, X), on_device(X + 100)
    with evaluated_calls(lambda: [converted]):
        run = copy.deepcopy(converted)
        for x in [frame, *(on_device(X * n) for n in range(later))]:
            assert_same(run(x), model(x), 1e-6)
        frame.data.neg_()
        for use in (lambda: run(frame), run.get_state, run.state_dict, lambda: copy.deepcopy(run)):
            with pytest.raises(ValueError, match="An earlier call's input_0 has been written to") as caught:
                use()
            assert "It is kept as self." in str(caught.value)
        run.reset_state()
        assert_same(run(frame), frame, 0)


def test_a_function_may_keep_its_state_in_a_closure():
    level = zeros()

    def smooth(x):
        nonlocal level
        level = (level + x) / 2
        return level

    run, x = runner(torch2trt.torch2trt(smooth, [on_device(X)])), on_device(X)
    for _ in range(3):
        assert_same(run(x), smooth(x), 1e-6)


def test_a_full_cache_raises_as_eager_does():
    model, tokens = as_module(Cache()), [floats(1, 3) for _ in range(4)]
    converted = assert_follows_eager(copy.deepcopy(model), tokens)
    converted.reset_state()
    run = runner(converted)
    for token in on_device(tokens):
        run(token)
    with pytest.raises(IndexError) as caught:
        run(token)
    assert_points_at(str(caught.value), "index_copy_")


def test_a_parameter_may_be_state():
    def step(self, x):
        self.level += x
        return self.level * 2

    assert_follows_eager(Keeper(step, level=nn.Parameter(zeros())), [floats(2, 3) for _ in range(3)])


def test_a_scalar_position_may_index_a_write():
    def step(self, x):
        self.ring[:, self.position] = x
        self.ring[self.position - 2, ..., self.position, 1:] += 1
        self.position.add_(1).remainder_(2)
        return self.ring.flip(0)[self.position]

    model = Keeper(step, ring=zeros(2, 4, 3), position=torch.tensor(0, device=DEVICE))
    assert_follows_eager(model, [floats(2, 3) for _ in range(5)])


def test_state_may_change_on_one_path_and_be_read_on_another():
    def step(self, x):
        self.age += 1
        if self.age > 2:
            self.age.zero_()
            self.key_frame = (x * 2,)
            return x
        return x - self.key_frame[0]

    model = Keeper(step, age=torch.tensor(0, device=DEVICE), key_frame=(zeros(),))
    assert_follows_eager(model, [floats(2, 3) for _ in range(7)])


def test_inputs_may_be_dynamic_beside_the_state():
    def step(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
        return x - self.mean

    assert_follows_eager(Keeper(step, mean=zeros(3)), [floats(n, 3) for n in (2, 1, 4, 3)], max_batch_size=4)


def test_state_goes_through_onnx():
    pytest.importorskip("onnx")

    def step(self, x):
        self.level = self.level * 0.5 + x
        return self.level.relu()

    assert_follows_eager(Keeper(step, level=zeros()), [floats(2, 3) for _ in range(3)], use_onnx=True)


def test_state_that_starts_as_none_converts_after_one_call():
    def step(self, x):
        self.hidden = self.cell(x, self.hidden)
        return self.hidden[0]

    model = as_module(Keeper(step, cell=nn.LSTMCell(3, 4), hidden=None))
    message = refusal(model, X)
    assert "self.hidden" in message
    assert "call the model once" in message
    with torch.inference_mode():
        model(on_device(X))
    assert_follows_eager(model, [floats(2, 3) for _ in range(3)], 2e-3)


def grows(self, x):
    self.a = torch.cat([self.a, x])
    return self.a.sum(0)


def widens(self, x):
    self.a = self.a.double() + x
    return self.a.float()


def lengthens(self, x):
    self.both = [x + self.both[0], *self.both]
    return self.both[0]


def writes_beside_a_view(self, x):
    self.a.add_(x)
    return self.row * 2


def shares_then_writes(self, x):
    result = self.a.add_(x) + self.b
    self.a = self.b = x * 2
    return result


def shares_then_hands_on(self, x):
    result = self.a.add_(x) + self.both[0]
    self.a, self.both = self.b, [self.both[1], x * 3]
    self.b = self.both[1]
    return result


def shares_on_another_path(self, x):
    if x.mean() > 2:
        return self.a.add_(x) + self.b
    self.a = self.b = x * 2
    return x


def writes_to_a_kept_input(self, x):
    result = self.a.mul_(2) + x
    self.a = x
    return result


@pytest.mark.parametrize(
    ("step", "what", "source"),
    [
        (grows, "self.a changes from float32[2, 3] to float32[4, 3]", "torch.cat"),
        (widens, "self.a changes from float32[2, 3] to float64[2, 3]", "double()"),
        (lengthens, "self.both[0] is no longer there after a call, or its list has another length", None),
        (writes_beside_a_view, "self.a is written in place, and shares its memory", "add_(x)"),
        (shares_then_writes, "self.a is written in place, and shares its memory", "add_(x)"),
        (shares_then_hands_on, "self.b is written in place, and shares its memory", "x * 3"),
        (shares_on_another_path, "self.a is written in place, and shares its memory", None),
        (writes_to_a_kept_input, "self.a is written in place, and shares its memory", "mul_(2)"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_state_that_an_engine_cannot_carry_is_refused(step, what, source):
    a = zeros()
    model = Keeper(step, a=a, row=a[0], b=zeros(), both=[zeros(), zeros()])
    message = refusal(model, X)
    assert what in message
    if source:
        assert_points_at(message, source)
    assert model.a is a
    assert not a.any()


def test_state_cannot_follow_a_dynamic_axis():
    def step(self, x):
        self.level = self.level + x
        return self.level

    assert "self.level changes from float32[1, 3] to" in refusal(
        Keeper(step, level=zeros(1, 3)), X[:1], max_batch_size=4
    )


def test_a_python_counter_beside_the_state_is_still_refused():
    def step(self, x):
        self.kept = self.kept[0] + x, self.kept[1] + 1
        return self.kept[0] * 2 if self.kept[1] > 1000 else self.kept[0]

    message = refusal(Keeper(step, kept=(zeros(), 0)), X)
    assert "may depend on self.kept[1]" in message
    assert_points_at(message, "> 1000")


def test_a_model_that_tells_its_state_from_a_copy_is_refused():
    def step(self, x):
        is_first = self.level is self.start
        self.level = self.level + x
        return x if is_first else self.level

    start = zeros() + 1
    assert "differs from eager" in refusal(Keeper(step, level=start, start=start), X)


def test_a_model_that_only_keeps_what_it_never_reads_has_no_state():
    def step(self, x):
        self.last, self.tables = x * 2, [table.to(x.dtype) for table in self.tables]
        return x + self.tables[0]

    assert convert(Keeper(step, last=zeros(), tables=[zeros(dtype=torch.int32)]), X).get_state() == {}


def test_the_state_takes_the_infinities_that_the_model_puts_there():
    def step(self, x):
        result = self.scores.relu() + x
        self.scores = x.masked_fill(x < 0, -torch.inf)
        return result

    assert_follows_eager(Keeper(step, scores=zeros()), [floats(2, 3) for _ in range(3)])


@needs_half
def test_in_half_the_state_has_room_for_what_calls_leave_and_raises_beyond_it():
    def step(self, x):
        result = F.linear(self.total, self.weight)
        self.total = self.total + x
        return result

    model = as_module(Keeper(step, total=zeros(), weight=nn.Parameter(torch.full((3, 3), 64.0))))
    x = zeros() + 200
    assert_same([(run := runner(convert(model, x, fp16_mode=True)))(x), run(x)], [x * 0, x * 192], 1e-3)
    small = x / 100
    run = runner(convert(model, small, fp16_mode=True))
    with pytest.raises(OverflowError, match=r"state\.total holds .*reset_state\(\)"):
        for count in range(400):
            assert_same(run(small), small * count * 192, 1e-2)
    assert count > 10


def test_calibration_meets_the_states_of_consecutive_calls():
    model, tokens = as_module(Cache(3)), on_device([floats(1, 3) for _ in range(2)])
    options = options_for(model, tokens[:1], {"int8_mode": True, "int8_calib_dataset": tokens})
    with opened(model, tokens[:1], options) as request:
        steps = request.calibration
    assert isinstance(steps, Steps)
    assert [int(position) for *_, position in steps] == [0, 1, 2, 0, 1, 2, 0, 1]
    assert_same(steps[2][1][:2], model.key(torch.cat(tokens)).detach(), 2e-3)
    assert not model.position.any()


def test_an_int8_engine_follows_its_state():
    def step(self, x):
        self.hidden = (self.mix(x) + self.back(self.hidden)).tanh()
        return self.hidden

    torch.manual_seed(0)
    model, calls = Keeper(step, mix=nn.Linear(3, 4), back=nn.Linear(4, 4), hidden=zeros(2, 4)), [X, -X, X / 2]
    algorithm = getattr(getattr(torch2trt.trt, "CalibrationAlgoType", None), "MINMAX_CALIBRATION", None)
    assert_follows_eager(model, calls, 0.06, int8_mode=True, int8_calib_dataset=calls, int8_calib_algorithm=algorithm)


def test_verify_and_diagnose_follow_the_state_and_leave_it_alone():
    model, token = as_module(Cache()), on_device(floats(1, 3))
    converted = torch2trt.torch2trt(model, {"token": token})
    with torch.no_grad():
        model(token)
    for inputs, count in (([token], 3), (None, 2)):
        report = torch2trt.verify(model, converted, inputs)
        assert report, report
        assert len(report.to_dict()["calls"]) == count
    assert torch2trt.diagnose(model, [token])
    assert (int(model.position), int(converted.get_state()["position"])) == (1, 0)
    assert "The engine has the state" in str(torch2trt.verify(as_module(Cache(5)), converted, [token]))


def test_verify_finds_a_difference_that_only_later_calls_show():
    def step(self, x):
        self.level = self.level * self.decay + x
        return self.level

    model = as_module(Keeper(step, level=zeros(), decay=0.5))
    converted = convert(model, X)
    model.decay = 0.6
    assert not torch2trt.verify(model, converted, [on_device(X)])
