"""Python that branches on a tensor's values or on a count, or reads a number from a tensor."""

import cmath
import csv
import json
import logging
import math
import operator
import random
import statistics
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch2trt
from support import (
    Net,
    assert_matches_eager,
    assert_points_at,
    assert_same,
    checked_conversions,
    convert,
    floats,
    layer_types,
    on_device,
    refusal,
    runner,
)
from torch2trt._capture.branches import exploration
from torch2trt._capture.tracing import tracer

X = floats(6, 4)
ONE = torch.where(torch.arange(6)[:, None] == 4, X.abs(), -X.abs())
SIGNS = {"also": [[X.abs()], [-X.abs()], [ONE], [X.flip(0)], [X * 9]]}


def rows(x):
    return x[x[:, 0] > 0]


def chain(x):
    if x[0, 0] > 0 and x[1, 1] < 0:
        x = x.sin()
    elif x[4].sum().relu():
        x = x.clone()
        x[0] = 7
    return x + 1 if x.max() > 1.5 else x.flip(0)


def unsafe_sides(x):
    """Each side gives NaN, or fails a check, for the inputs of the other."""
    if x.min() > 0:
        torch._assert_async(x.sum() > 0)
        return x.log().relu()[0] + (100 // (x[0] > 0).long())
    place = (x[:, 0] > 0).all().long() * 50
    return x[place] + rows(-x).max()


def nested_check(x):
    if x[0, 0] < 0:
        if x.min() > 0:
            raise ValueError("never")
        return -x
    assert x[0, 0] >= 0
    return x


def converging(x):
    for _ in range(3):
        if x.abs().max() < 1:
            break
        x = x / 3
    return x


def shortcut(x):
    found = rows(x)
    if len(found) == 0:
        return {"rows": x.new_zeros(0, 4), "labels": torch.zeros(0, dtype=torch.int64, device=x.device), "all": x}
    return {"rows": found / found.max(), "labels": found.argmax(1), "all": x - found.mean(0)}


def regrouped(x):
    found = rows(x)
    if found.shape[0] > 0:
        found = found.reshape(found.shape[0], -1, 2)
    return found[:, 1:].reshape(-1, 2)


def placeholder(x):
    found = rows(x) * x[:, 1:2][x[:, 0] > 0]
    return found * 2 if found.numel() else x.new_ones(1, 4)


def capped(x):
    found = rows(x)
    if found.shape[0] > 2:
        found = found[found[:, 1].argsort(descending=True)[:2]]
    if found.shape[0] > 100:
        return found.numpy()
    return found


def two_masks(x):
    found = torch.cat([rows(x), rows(x - 1)])
    return found.amax(0) if found.shape[0] else x[0]


MODELS = [chain, unsafe_sides, nested_check, converging, shortcut, regrouped, placeholder, capped, two_masks]


@pytest.mark.parametrize("model", MODELS)
def test_every_side_matches_eager(model):
    with checked_conversions():
        assert_matches_eager(model, X, **SIGNS)


@pytest.mark.parametrize("model", [shortcut, unsafe_sides])
def test_the_sample_may_take_the_other_side(model):
    with checked_conversions():
        run = runner(convert(model, -X.abs(), min_shapes=[(5, 4)], max_shapes=[(8, 4)]))
    for x in on_device([X.abs()[:5], -X.abs(), ONE]):
        assert_same(run(x), model(x), 1e-5)


def test_a_fault_on_the_side_that_is_taken_fails_the_call():
    run = runner(convert(lambda x, i: x[i] if x.sum() > 0 else x[:1], X.abs(), torch.tensor([2])))
    x, beyond = on_device([X.abs(), torch.tensor([6])])
    assert_same(run(-x, beyond), -x[:1], 0)
    with pytest.raises(IndexError, match="out of range"):
        run(x, beyond)


def test_what_follows_a_branch_is_built_once():
    def forward(x, conv):
        if x.max() > 1:
            x = x / 255
        y = conv(x).flatten(1).t()
        found = rows(y)
        return found if len(found) else y[:0]

    model, image = Net(forward, conv=nn.Conv1d(3, 2, 3)), torch.rand(1, 3, 9)
    converted = assert_matches_eager(model, image, also=[[image * 5]])
    assert [str(kind).rpartition(".")[2] for kind in layer_types(converted)].count("CONVOLUTION") == 1


def test_half_precision_allows_for_the_side_that_the_sample_does_not_take():
    def forward(x, linear):
        return linear(x * 3e4 if x[0, 0] == 0.25 else x).sum(1)

    model, x = Net(forward, linear=nn.Linear(4, 4)), on_device(X.sign() * 4)
    x[0, 0] = 0.25
    assert_same(runner(convert(model, X, fp16_mode=True))(x), model(x), 1e-2)


def validated(boxes):
    is_degenerate = boxes[:, 2:] <= boxes[:, :2]
    if is_degenerate.any():
        first = boxes[torch.where(is_degenerate.any(1))[0][0]].tolist()
        torch._assert(False, f"Found the box {first}")
    if not len(rows(boxes)):
        raise RuntimeError("All are outside")
    return boxes[:, 2:] - boxes[:, :2]


def test_a_branch_that_raises_is_a_check():
    good = on_device(torch.cat([X[:, :2].abs(), X[:, :2].abs() + 0.01], 1))
    with checked_conversions():
        run = runner(convert(validated, good, max_batch_size=8))
    assert_same(run(good[:3] * 2), validated(good[:3] * 2), 1e-6)
    with pytest.raises(ValueError, match=r"raises AssertionError \(Found the box") as caught:
        run(good.flip(1))
    assert_points_at(str(caught.value), "is_degenerate.any()")
    with pytest.raises(ValueError, match="All are outside"):
        run(good - 50)


@pytest.mark.skipif(not hasattr(torch, "cond"), reason="this torch has no torch.cond")
def test_cond():
    def forward(x):
        return torch.cond(x.min() > 0, lambda y: y.log(), lambda y: y.cos(), (x,))

    run = runner(convert(forward, X))
    for x, want in on_device([(X.abs(), X.abs().log()), (X, X.cos())]):
        assert_same(run(x), want, 1e-5)


def numbers(x):
    low, high, place = x.min().item(), float(x.max()), int(x[:, 0].argmax())
    y = (x - low) / max(high - low, 1e-3) + math.sqrt(abs(low)) ** 3
    y[0] = high
    filled = (x[0] * 0).long().masked_fill(x[0] > 0, place // 2), torch.tensor([low, 1], device=x.device)
    return y.clamp(max=high), x[place] * int(x[0, 0] * 3), (x > 0).int().sum() * place, x.half() * (low * 1e-2), *filled


def test_numbers_that_feed_arithmetic():
    assert_matches_eager(numbers, X, tolerance=1e-3, **SIGNS)


def test_a_number_fills_a_tensor():
    try:
        assert_matches_eager(lambda x: torch.full((2,), x.max().item(), device=x.device), X)
    except torch2trt.ConversionError as error:  # older torch parses its arguments before it asks any mode
        assert "full() received an invalid combination" in str(error)


def test_a_number_is_compared_as_python_does():
    values = [torch.tensor([value]) for value in (0.1, 0.7, 0.09, 0.8)]  # float32 rounds one up, and one down
    model = lambda x: x + (x.item() > 0.1) + 2 * (float(x) >= 0.7)  # noqa: E731
    assert_matches_eager(model, values[0], also=[[x] for x in values])


def test_a_division_of_numbers_by_zero_fails_the_call():
    run = runner(convert(lambda x: x * (1 / x.max().item()), X))
    with pytest.raises(ValueError, match="division by zero"):
        run(on_device(X * 0))


def test_what_eager_cannot_do_with_nothing_found_fails_the_call():
    run = runner(convert(lambda x: torch.cat([found for found in [rows(x)] if len(found)]), X))
    assert_same(run(on_device(ONE)), rows(on_device(ONE)), 0)
    with pytest.raises(ValueError, match="The model raises"):
        run(on_device(-X.abs()))


def test_a_side_that_is_only_tried_has_no_effect(tmp_path, capsys):
    def forward(x):
        if x.max() > 50:
            print("alarm")
            (tmp_path / "alarm").write_text("!")
        return x * 2

    convert(forward, X)
    assert "alarm" not in capsys.readouterr().out
    command = [sys.executable, "-c", f"open({str(tmp_path / 'alarm')!r}, 'w')"]
    assert "acts outside the model" in refusal(lambda x: x * subprocess.call(command) if x.max() > 50 else x, X)
    assert not list(tmp_path.iterdir())


def endless(x):
    while x.abs().max() > 1:
        x = x / 2
    return x


def many_paths(x):
    for place in range(3):
        x = -x if x.flatten()[place] > 0 else x
    return x


REFUSED = {
    endless: ("loop", "while x.abs()"),
    many_paths: ("paths", "flatten()[place]"),
    (lambda x: x if x.sum() > 0 else None): ("no tensor", ""),
    (lambda x: (x, 1) if x.sum() > 0 else (x, 2)): ("different Python values", "(x, 1)"),
    (lambda x: rows(x).long() if len(rows(x)) else x[:0]): ("int64[?, 4] and float32[0, 4]", "rows(x).long()"),
    (lambda x: x * int(x.max().item() * 10)): ("Python reads", "* 10"),
    (lambda x: x * {"1": 5}.get(str(x.argmax().item()), 1)): ("Python reads", "str("),
    (lambda x: x * {"99": 5}.get(f"{x.argmax()}", 1)): ("text of a tensor", "argmax"),
    (lambda x: -x if str(x.argmax()) == "tensor(99)" else x): ("text of a tensor", "str("),
    (lambda x: -x if "nan" in repr(x) else x): ("text of a tensor", "repr("),
    (lambda x: -x if format(x.max(), ".0f") == "99" else x): ("text of a tensor", "format("),
    (lambda x: -x if rows(x)[:1, 0] else x): ("truth of a tensor", "rows(x)"),
    (lambda x: x[: int(x.argmax())]): ("Python reads", "argmax"),
    (lambda x: x * random.random() if x.max() > 50 else x): ("random number", "random.random()"),
    (lambda x: rows(x) * random.random() if len(rows(x - 50)) else x[:0]): ("random number", "random.random()"),
    (lambda x: x * random.random() if float(x.max()) > 50 else x): ("random number", "random.random()"),
}


@pytest.mark.parametrize("model", REFUSED, ids=range(len(REFUSED)))
def test_refusals(model, monkeypatch):
    monkeypatch.setattr(exploration, "MOST_PATHS", 4)
    monkeypatch.setattr(tracer, "_MOST_QUESTIONS", 8)
    what, source = REFUSED[model]
    message = refusal(model, X)
    assert what in message
    if source:
        assert_points_at(message, source)


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls if x.max() > 50 else x


def test_state_that_only_the_other_side_uses_is_found():
    model = Counting()
    assert "self.calls" in refusal(model, X)
    assert model.calls == 0


class Latching(nn.Module):
    has_seen_a_peak = False

    def forward(self, x):
        if x.max() > 50:
            self.has_seen_a_peak = True
            return x
        return -x if self.has_seen_a_peak else x


def test_state_that_one_side_leaves_for_the_other_is_found():
    assert "has_seen_a_peak" in refusal(Latching(), X)


@pytest.mark.parametrize(
    "test",
    [
        lambda x: (x > 0).sum().item() / len(x) >= 0.7,
        lambda x: (x > 0).float().sum().item() / -10 < -0.3,
        lambda x: len(x[x > 0]) * 0.1 > 0.3,
    ],
)
def test_a_share_that_equals_its_threshold_compares_as_in_python(test):
    calls = [[hits - 0.5 - torch.arange(10.0)] for hits in (5, 0, 3, 4, 6, 7, 10)]
    assert_matches_eager(lambda x: x * 2 if test(x) else x, *calls[0], also=calls[1:])


def per_cent(hits, total):
    return hits / total * 100 > 30


TIES = {
    "a product": lambda x: (x > 0).sum().item() * 0.1 > 0.3,
    "two numbers": lambda x: per_cent((x > 0).sum().item(), (x < 99).sum().item()),
    "counted in floats": lambda x: per_cent((x > 0).float().sum().item(), 10),
    "two counts": lambda x: per_cent(len(x[x > 0]), len(x[x < 99])),
    "cancelled": lambda x: -abs(min((x > 0).sum().item() / 10 - 0.3, 0.5)) < 0,
}


@pytest.mark.parametrize("name", TIES)
def test_a_tie_that_rounding_decides_fails_the_call(name):
    model = lambda x: x * 2 if TIES[name](x) else x  # noqa: E731
    run = runner(convert(model, torch.ones(10)))
    for x in on_device([hits - 0.5 - torch.arange(10.0) for hits in (0, 2, 4, 10)]):
        assert_same(run(x), model(x), 0)
    with pytest.raises(ValueError, match="Rounding decides"):
        run(on_device(2.5 - torch.arange(10.0)))


def test_a_tie_on_the_sample_is_named():
    assert "Compare whole numbers" in refusal(lambda x: x * 2 if TIES["a product"](x) else x, 2.5 - torch.arange(10.0))


def test_a_tie_with_no_rounding_is_as_in_python():
    def model(x):
        hits, total = len(x[x > 0]), len(x[x < 99])
        return x * 2 if hits / total >= 0.7 or (x > 0).sum().item() / 10 * 100 == 50 or hits == total * 0.5 + 1 else x

    calls = [[hits - 0.5 - torch.arange(10.0)] for hits in range(11)]
    assert_matches_eager(model, *calls[0], also=calls[1:])
    most = lambda x: x * 2 if (x > 0).sum().item() > x.shape[0] / 2 else x  # noqa: E731
    assert_matches_eager(most, *calls[0], also=calls[1:], max_shapes=[(20,)])


def test_a_number_equals_the_bound_that_it_was_held_to_and_needs_no_check():
    model = lambda x: x * 2 if max(x.item(), 0.3) > 0.3 or x.item() / 10 < -1 else x  # noqa: E731
    converted = assert_matches_eager(model, torch.tensor([0.1]), also=[[torch.tensor([0.4])], [torch.zeros(1)]])
    assert converted.network.num_outputs == 1


@pytest.mark.parametrize("held", [lambda share: share, lambda share: max(share, 0.3)])
def test_a_tie_of_a_float_input_fails_the_call_if_its_numbers_are_whole(held):
    model = lambda x: x * 2 if held(x[0].item() * 0.1 - x[1].item()) > 0.3 else x  # noqa: E731
    run = runner(convert(model, torch.tensor([0.7, 0.1])))
    for x in on_device(torch.tensor([[0.0, 0], [2, 0], [4, 0], [3.5, 0]])):
        assert_same(run(x), model(x), 0)
    run(on_device(torch.tensor([3.5, 0.05])))  # an accident, which may fall either way
    with pytest.raises(ValueError, match="Rounding decides"):
        run(on_device(torch.tensor([3.0, 0])))


INTERVALS = {
    "seconds": (lambda t: t[1].item() / 1000 - t[0].item() / 1000, torch.int64),
    "of nanoseconds": (lambda t: t[1].item() / 1e9 - t[0].item() / 1e9, torch.int64),
    "made floats": (lambda t: float(t[1]) - float(t[0]), torch.int64),
    "less a float": (lambda t: t[1].item() - 1.0 * t[0].item(), torch.int64),
    "float64": (lambda t: t[1].item() - t[0].item(), torch.float64),
}


@pytest.mark.parametrize("use", [operator.truediv, operator.mul])
@pytest.mark.parametrize("name", INTERVALS)
def test_numbers_that_cancel_beyond_float32s_digits_fail_the_call(name, use):
    interval, dtype = INTERVALS[name]
    model, times = lambda x, t: use(x, interval(t)), torch.tensor([0, 33], dtype=dtype)
    run, early = runner(convert(model, X, times)), on_device([X, times + 900])
    assert_same(run(*early), model(*early), 1e-4)
    with pytest.raises(ValueError, match="cancel here") as caught:
        run(*on_device([X, times + 86_400_000]))
    assert_points_at(str(caught.value), "use(x, interval(t))")


def test_a_sample_on_which_they_cancel_is_refused():
    text = refusal(lambda x, t: x / INTERVALS["seconds"][0](t), X, torch.tensor([86_400_000, 86_400_033]))
    assert "Subtract the whole numbers" in text


def test_numbers_that_cancel_harmlessly_convert():
    def model(x, t):
        return x / ((t[1].item() - t[0].item()) / 1000), x + (t[2].item() / 10 - 0.3)

    assert_matches_eager(model, X, torch.tensor([0, 33, 1]), also=[[X, torch.tensor([86_400_000, 86_400_033, 3])]])


def test_a_letterbox_is_undone_at_any_size():
    def model(boxes, size):
        height, width = size.tolist()
        gain = min(640 / height, 640 / width)
        return (boxes - (640 - width * gain) / 2) / gain, (height / width - 0.75) / boxes, boxes / (1 - 0.999**height)

    sizes = [(1080, 1920), (375, 500), (2160, 3840), (1920, 1080), (480, 854), (1, 1)]
    calls = [[X.abs() + 100, torch.tensor(size)] for size in sizes]
    assert_matches_eager(model, *calls[0], also=calls[1:], tolerance=1e-4)


def test_a_float64_with_too_many_digits_is_not_made_an_int():
    run = runner(assert_matches_eager(lambda t: torch.arange(3, device=t.device) + int(t), torch.tensor(5.5).double()))
    with pytest.raises(ValueError, match="more digits"):
        run(on_device(torch.tensor(2**24 + 1, dtype=torch.float64)))


class Hysteresis(nn.Module):
    is_on = False

    def __init__(self, test):
        super().__init__()
        self.test = test

    def forward(self, x):
        if self.test(x, self.is_on):
            self.is_on = True
            return x
        self.is_on = False
        return -x


@pytest.mark.parametrize(
    "test",
    [
        lambda x, is_on: x.max() > (50 if is_on else 60),
        lambda x, is_on: x.max().item() > (50 if is_on else 60),
        lambda x, is_on: len(rows(x)) > (1 if is_on else 0),
        lambda x, is_on: len(x[x > (50 if is_on else 60)]),
    ],
)
def test_a_threshold_that_a_flag_chooses_is_found(test):
    assert "self.is_on" in refusal(Hysteresis(test), X)


class WarmingUp(nn.Module):
    calls = 0

    def __init__(self, read, test, only_logs):
        super().__init__()
        self.read, self.test, self.only_logs = read, test, only_logs

    def forward(self, x):
        self.calls += 1
        value = self.read(x)
        if self.calls > 30 and self.test(value):
            print(f"saw {value}")
            return x if self.only_logs else -x
        return x


@pytest.mark.parametrize(
    ("read", "test"),
    [
        (lambda x: x, lambda x: x.max() > 50),
        (lambda x: x, lambda x: torch.equal(x, -x)),
        (lambda x: float(x.max()), lambda top: math.sqrt(top) * 2 > 50),
        (lambda x: x[0].tolist(), lambda row: max(row) > 50),
        (rows, lambda found: not len(found)),
        (lambda x: (float(x.max()), rows(x))[1], lambda found: not len(found)),
        (lambda x: rows(x).shape[0], lambda count: count - 1 < 0),
        (lambda x: len(rows(x)), lambda count: 0.5 * count > 20),
        (lambda x: rows(x).shape[0], lambda count: operator.lt(20.5, count)),
        (lambda x: x.argmax().item(), lambda place: np.float32(0.5) * place > 20),
        (lambda x: x, lambda x: x.cpu().numpy().max() > 50),
        (lambda x: x, lambda x: (x.cpu().numpy() > 50).nonzero()[0].shape[0]),
        (lambda x: x, lambda x: np.any(np.isnan(x.cpu().numpy()))),
    ],
)
def test_a_branch_that_only_later_calls_reach_is_found(read, test):
    assert "self.calls" in refusal(WarmingUp(read, test, only_logs=False), X)
    assert_matches_eager(WarmingUp(read, test, only_logs=True), X)


@pytest.mark.parametrize("test", [lambda x: np.asarray(x.cpu()).max() > 50, lambda x: "nan" in f"got {x}"])
def test_a_later_test_that_cannot_be_followed_is_refused(test):
    assert "self.calls" in refusal(WarmingUp(lambda x: x, test, only_logs=False), X)


class Recording(nn.Module):
    calls = 0

    def __init__(self, folder):
        super().__init__()
        self.path = str(folder / "frame.npy")

    def forward(self, x):
        self.calls += 1
        count = len(rows(x))
        if self.calls % 30 == 0:
            np.save(self.path, x.cpu().numpy())
            np.save(self.path, x.cpu())
            logging.info("mean %.2f of %s", x.cpu().numpy().mean(), x)
            print(json.dumps({"rows": count}), 0.5 * count, torch.arange(count) * count, [0] * count)
            print(statistics.mean([count, count]))
            frame = x.cpu().numpy()
            if frame.max() > 50:
                np.save(self.path, frame)
            self.latest = x.cpu().numpy()
            with open(self.path + ".csv", "a") as table:
                csv.writer(table).writerow([self.calls, count, float(x.max())])
        return x * 2


def test_a_copy_that_later_calls_only_log_or_save_converts(tmp_path):
    assert_matches_eager(Recording(tmp_path), X)
    assert not list(tmp_path.glob("*.csv"))


class Late(nn.Module):
    calls = 0

    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, x):
        self.calls += 1
        count, top = len(x[x > 100]), x.max().item()
        y = x * top + count
        if self.calls > 30:
            return self.step(y, count, top)
        return y


def clipped(y, *_):
    values = y.cpu().numpy()
    values[values > 100] = 100
    return y


def doubled(y, *_):
    values = y.cpu().numpy()
    values *= 2
    return y


def by_a_log_of_its_own(y, *_):
    seen = []

    def log(values):
        seen.append(values.max() > 100)

    log(y.cpu().numpy())
    return -y if seen[0] else y


def by_a_list_that_is_named_for_saving(y, *_):
    seen = []
    save = seen.append
    save(y.cpu().numpy())
    return -y if seen[0].max() > 100 else y


def by_a_local_import(y, count, top):
    import math as own

    return -y if own.fabs(top) > 100 else y


LATE = {
    "its own log": by_a_log_of_its_own,
    "a list named save": by_a_list_that_is_named_for_saving,
    "range": lambda y, count, top: -y if list(range(count)) else y,
    "an index": lambda y, count, top: [y, -y][count],
    "a slice": lambda y, count, top: y[count:],
    "a loop over rows": lambda y, count, top: -y if list(y[y > 100]) else y,
    "a set": lambda y, count, top: -y if count in {3, 4} else y,
    "text": lambda y, count, top: -y if f"{top:.0f}" == "99" else y,
    "bits": lambda y, count, top: -y if count & 1 else y,
    "statistics": lambda y, count, top: -y if statistics.mean([count, 1]) > 100 else y,
    "a ufunc": lambda y, count, top: -y if np.isnan(top) else y,
    "a norm": lambda y, count, top: -y if np.linalg.norm([count, 1]) > 100 else y,
    "a real part": lambda y, count, top: -y if top.real > 100 else y,
    "compiled code": lambda y, count, top: -y if cmath.sqrt(top).real > 100 else y,
    "a local import": by_a_local_import,
    "a list of values": lambda y, count, top: -y if math.fsum(y.flatten()[:4].tolist()) > 100 else y,
}


@pytest.mark.parametrize("name", LATE)
def test_what_only_later_calls_do_with_a_count_or_a_copy_is_found(name):
    assert "self.calls" in refusal(Late(LATE[name]), X)


@pytest.mark.skipif(torch.cuda.is_available(), reason="only on the CPU does NumPy share the memory")
@pytest.mark.parametrize("write", [clipped, doubled])
def test_a_later_write_through_numpy_is_refused_where_it_reaches_the_result(write):
    assert "self.calls" in refusal(Late(write), X)
    assert_matches_eager(Late(lambda y, *_: (write(y + 1), y)[1]), X)


def test_the_text_of_a_constant_or_in_a_message_converts():
    def shown(x):
        line = f"top {x.max():.2f} of {x!r}"
        print(line, x, [x])
        logging.warning("got %s", x)
        if x.max() > 50:
            raise ValueError(f"too great: {x}")
        return x * {"3": 5}[f"{torch.tensor(3)}"]

    assert_matches_eager(shown, X)


@pytest.mark.parametrize("shape", [lambda x: x.shape, lambda x: (-1, 4, 4)])
def test_a_reshape_that_changes_nothing_only_at_the_greatest_batch(shape):
    also = [[floats(batch, 4, 4)] for batch in (1, 3, 4)]
    assert_matches_eager(lambda x: x.transpose(0, 1).reshape(shape(x)), floats(2, 4, 4), also=also, max_batch_size=4)


class Throttled(nn.Module):
    last = 0.0

    def forward(self, x):
        is_due, self.last = time.time() - self.last > 1e-9, time.time()
        return x if is_due else -x


def test_the_time_since_an_earlier_call_is_no_time_limit():
    assert "may depend on" in refusal(Throttled(), X)


def per_image(batch, seconds=None):
    start, results, missed = time.time(), [batch.new_zeros(0, 4)] * len(batch), []
    for number, x in enumerate(batch):
        found = rows(x)
        if not found.shape[0]:
            missed.append(number)
            continue
        results[number] = found * (-1 if missed == [1] else 2)
        if seconds and time.time() - start > seconds:
            break
    return results


BATCH = torch.stack([X, -X.abs(), ONE])


def test_the_shortcuts_of_a_batch_are_right_in_every_combination():
    assert_matches_eager(per_image, BATCH.roll(1, 0), also=[[-BATCH.abs()], [BATCH]])


def test_a_batch_with_too_many_combinations_is_refused(monkeypatch):
    monkeypatch.setattr(exploration, "MOST_PATHS", 2)
    assert "for one image" in refusal(per_image, BATCH)


def test_a_time_limit_is_left_out_with_a_warning():
    with pytest.warns(UserWarning, match="time limit") as caught:
        assert_matches_eager(lambda batch: per_image(batch, seconds=30), BATCH[:2], also=[[BATCH[1:3]]])
    assert_points_at(str(caught[0].message), "time.time() - start")


@pytest.mark.parametrize(
    "is_late",
    [
        lambda start: time.time() - start > 0.03,
        lambda start: (time.time() - start) * 1000 > 30,
        lambda start: time.time() > start + 0.03,
        lambda start: time.perf_counter_ns() - time.perf_counter_ns() < -30_000_000,
    ],
)
def test_a_short_time_limit_is_refused(is_late):
    def refine(x):
        return x if is_late(time.time()) else x * 2

    message = refusal(refine, X)
    assert "a time limit of 0.03 s" in message
    assert_points_at(message, "lambda start")


@pytest.mark.parametrize(("before", "within", "is_late"), [(0, 0.11, True), (0.11, 0, False)])
def test_a_time_limit_is_refused_only_if_eager_overruns_it_at_some_shape(monkeypatch, before, within, is_late):
    monkeypatch.setattr("torch2trt._capture.hidden_state.search._LEAST_SECONDS", 0)
    slow_shapes = [(4, 3)]

    def refine(x):
        time.time()  # as for a log
        time.sleep(before * slow_shapes.count(x.shape))
        start = time.time()
        time.sleep(within * slow_shapes.count(x.shape))
        return x if time.time() - start > 0.1 else x * 2

    if is_late:
        assert "runs late" in refusal(refine, floats(1, 3), max_batch_size=4)
    else:
        with pytest.warns(UserWarning, match="leaves out the time limit"):
            convert(refine, floats(1, 3), max_batch_size=4)


class Anchored(nn.Module):
    """Like a detector's head, which keeps the anchors of its last call."""

    shape = None

    def forward(self, x):
        if self.shape != x.shape:
            self.anchors, self.shape = x.new_ones(x.shape[1] * x.shape[2]).cumsum(0), x.shape
        return x.flatten(1) * self.anchors


RANGE = {"min_shapes": [(1, 2, 2)], "max_shapes": [(3, 6, 6)]}


@pytest.mark.parametrize("earlier", [(1, 4, 5), (3, 6, 6)])
def test_a_cache_for_one_shape_does_not_rule_out_any(earlier):
    model = Anchored()
    model(on_device(floats(*earlier)))
    run = runner(convert(model, floats(1, 4, 5), **RANGE))
    for x in on_device([floats(*shape) for shape in ((1, 4, 5), (1, 5, 4), (2, 4, 5), (3, 6, 6), (1, 4, 2))]):
        assert_same(run(x), Anchored()(x), 1e-6)


def test_a_cache_that_differs_from_what_is_computed_is_refused():
    model = Anchored()
    model(on_device(floats(1, 4, 5)))
    model.anchors[7] += 1e-3
    assert_points_at(refusal(model, floats(1, 4, 5), **RANGE), "self.shape != x.shape")


class Tiring(Counting):
    def forward(self, x):
        self.calls += 1
        return -x if x.shape[1] == 5 and self.calls > 1000 else x + 1


def test_state_that_matters_only_at_one_shape_is_found():
    assert "self.calls" in refusal(Tiring(), floats(1, 3, 3), **RANGE)


def test_a_table_is_resized_except_at_its_own_size():
    def forward(x, table):
        is_native = x.shape[1] * x.shape[2] == 16 and x.shape[1] == x.shape[2]
        return x + (table if is_native else F.interpolate(table, x.shape[1:], mode="bicubic"))[0]

    model = Net(forward, table=nn.Parameter(floats(1, 1, 4, 4)))
    assert_matches_eager(model, floats(1, 3, 5), also=[[floats(1, 4, 4)], [floats(2, 4, 4)]], **RANGE)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_leaves_out_padding_only_if_it_is_at_the_ends():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1, nn.LayerNorm(8))
    nn.init.normal_(encoder.norm.bias)
    model = Net(lambda x, padding, encoder: encoder(x, src_key_padding_mask=padding), encoder=encoder)
    x, at_the_ends = on_device([floats(2, 4, 8), torch.arange(4) >= torch.tensor([[2], [3]])])
    run = runner(convert(model, x, at_the_ends))
    for padding in (at_the_ends, at_the_ends.flip(1)):
        with torch.no_grad():
            assert_same(run(x, padding), model(x, padding), 1e-4)


@pytest.mark.parametrize("fp16_mode", [False, True])
def test_a_detector_with_its_own_shortcuts(fp16_mode):
    nms = pytest.importorskip("torchvision").ops.nms

    def forward(candidates):
        found = candidates[candidates[:, 4] > 0.5]
        if not found.shape[0]:
            return torch.zeros(0, 5, device=candidates.device)
        if found.shape[0] > 12:
            found = found[found[:, 4].argsort(descending=True)[:12]]
        found[:, :4] /= torch._shape_as_tensor(candidates)[:1].max().to(found.dtype)
        return found[nms(found[:, :4], found[:, 4], 0.4)[:8]]

    corners = torch.rand(30, 2) * 40
    calls = [[torch.cat([corners, corners + 15, torch.linspace(0, top, 30)[:, None]], 1)] for top in (0.6, 0.4, 9)]
    assert_matches_eager(forward, *calls[0], also=calls[1:], fp16_mode=fp16_mode)


@pytest.mark.parametrize("summary", [torch.bincount, torch.unique, torch.unique_consecutive])
def test_a_side_may_count_or_sort_out_the_rows_that_it_has(summary):
    def model(x):
        rows = x[x > 0]
        return summary((rows * 3).long()) if len(rows) else x.new_zeros(1, dtype=torch.int64)

    x = floats(8)
    assert_matches_eager(model, x, also=[[-x.abs()], [x.abs()], [x / 4]])
