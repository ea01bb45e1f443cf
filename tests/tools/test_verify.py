"""`torch2trt.verify`. A faulty engine is a right one for another model, or a stand-in that spoils its results."""

import base64
import collections
import copy
import io
import json
import re
from html.parser import HTMLParser

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import DEVICE, HAS_GPU, Net, as_module, convert, floats, needs_half, on_device
from support.scorer import loaded, saved_and_read
from torch2trt import ListDataset, TRTModule, torch2trt, verify
from torch2trt._capture.isolation import indices
from torch2trt._ir.limits import Limit
from torch2trt._ir.ports import Input, Output
from torch2trt._ir.signature import Signature
from torch2trt._ir.structure import Structure
from torch2trt._tools.verify import random_calls
from torch2trt._tools.verify.subject import Subject
from torch2trt.trt_module import engine_of

PRECISIONS = {"float32": {}, "half": {"fp16_mode": True}, "int8": {"int8_mode": True}}


def figures(report, output=0):
    return report.to_dict()["calls"][0]["outputs"][output]


def counts(report, output=0):
    return figures(report, output)["differing"], figures(report, output)["near_ties"]


def standing_in(monkeypatch, function, signature, is_foreign=False):
    subject = Subject("engine", "a stand-in", function, signature, torch.device(DEVICE), is_foreign)
    monkeypatch.setattr(Subject, "of", lambda _: subject)
    return TRTModule()


def ports_of(tensors):
    return [Input(f"input_{n}", x.dtype, *[tuple(x.shape)] * 3) for n, x in enumerate(tensors)]


@pytest.fixture
def against(monkeypatch):
    """Verifies `model` against a function in the place of its engine. With `rows`, lengths depend on values."""

    def against(model, function, *inputs, precision="float32", rows=False, given=True):
        model, inputs = as_module(model), on_device(list(inputs))
        structure, results = Structure.of(function(*copy.deepcopy(inputs)), "result")
        outputs = [Output(f"output_{n}", y.dtype, trims=[(0, 0)] * rows) for n, y in enumerate(results)]
        signature = Signature(ports_of(inputs), outputs, Structure.of(inputs, "")[0], structure, precision=precision)
        return verify(model, standing_in(monkeypatch, function, signature), inputs if given else None)

    return against


def segment(x, body, align_corners=False):
    scores = F.interpolate(body(x), scale_factor=2, mode="bilinear", align_corners=align_corners)
    return {"mask": scores.argmax(1), "scores": scores}


@pytest.fixture(scope="module", params=PRECISIONS)
def segmenter(request):
    torch.manual_seed(0)
    model = as_module(Net(segment, body=nn.Conv2d(4, 4, 3, padding=1)))
    x = on_device(torch.randn(2, 4, 24, 24))
    return model, convert(model, x, **PRECISIONS[request.param]), x


def test_a_right_engine_agrees_and_says_what_ran(segmenter):
    model, converted, x = segmenter
    for report in verify(model, converted, [x]), verify(model, converted):
        assert report, report
        found = json.loads(json.dumps(report.to_dict(), allow_nan=False))
        assert found["ran"] == ("engine" if HAS_GPU else "evaluator")
        assert ("TensorRT" if HAS_GPU else "ran on the evaluator") in str(report)
        assert figures(report, 1)["mean_error"] <= figures(report, 1)["max_error"] <= figures(report, 1)["tolerance"]


def test_a_shift_of_half_a_pixel_at_most_is_found(segmenter):
    model, converted, x = segmenter
    shifted = as_module(Net(lambda x, body: segment(x, body, align_corners=True), body=model.body))
    report = verify(shifted, converted, [x])
    assert not report and not figures(report, 0)["agrees"] and not figures(report, 1)["agrees"]
    assert re.search(r"output_1 differs in .*test_verify.py line", str(report))


def test_one_wrong_label_is_found(segmenter):
    model, converted, x = segmenter
    with torch.no_grad():
        scores = model(x)["scores"]
    place = int((scores.amax(1) - scores.amin(1)).argmax())

    def with_one_changed(x, body):
        result = segment(x, body)
        result["scores"].movedim(1, -1)[place // 48**2, place // 48 % 48, place % 48] *= -1
        return {**result, "mask": result["scores"].argmax(1)}

    differing, near_ties = counts(verify(as_module(Net(with_one_changed, body=model.body)), converted, [x]))
    assert differing == near_ties + 1


def test_a_checkpoint_runs_on_a_gpu_and_says_why_not_elsewhere(segmenter):
    model, converted, x = segmenter
    if HAS_GPU:
        assert verify(copy.deepcopy(model).cpu(), loaded(saved_and_read(converted)), [x.cpu()])
        return
    with pytest.warns(UserWarning, match="will not load on a Jetson"):
        module = loaded(saved_and_read(converted))
    with pytest.raises(RuntimeError, match=r"needs a GPU.*checkpoint"):
        verify(model, module)


@pytest.mark.gpu
def test_a_bare_engine(segmenter):
    model, converted, x = segmenter
    report = verify(model, TRTModule(converted.engine, ["input_0"], ["output_0", "output_1"]), [x])
    assert "does not record its precision" in str(report)
    assert report or engine_of(converted).signature.precision == "int8", report


def test_an_engine_built_elsewhere_has_its_own_names_order_and_dtypes(monkeypatch):
    def model(x, *, places):
        return {"picked": x.gather(1, places), "best": x.argmax(1)}

    def engine(places, x):
        return x.gather(1, places.long()), x.argmax(1).int()

    ports = [Input("places", torch.int32, (1, 2), (2, 2), (9, 2)), Input("x", torch.half, (1, 5), (2, 5), (9, 5))]
    outputs = [Output("picked", torch.half), Output("best", torch.int32)]
    signature = Signature(ports, outputs, Structure.from_schema([0, 1]), Structure.from_schema((0, 1)))
    converted = standing_in(monkeypatch, engine, signature, is_foreign=True)
    report = verify(model, converted, on_device({"x": floats(3, 5), "places": torch.randint(5, (3, 2))}))
    assert report and "does not record its precision" in str(report)
    assert verify(lambda places, x: model(x, places=places), converted)
    assert "gives 1 tensor(s)" in str(verify(lambda places, x: x, converted))
    with pytest.raises(ValueError, match="has 1 tensor"):
        verify(model, converted, [floats(3, 5)])


class Keyworded(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.calls = nn.Embedding(11, 3), []

    def forward(self, tokens, pair, *, scale):
        self.calls.append(tokens.shape)
        pair[1].neg_()
        return {"sum": (self.table(tokens) + pair[0]) * scale, "is_high": pair[1] > 0, "nothing": None}


@pytest.fixture(scope="module")
def keyworded():
    def arguments(rows, length):
        given = {"tokens": torch.randint(11, (rows, length)), "pair": [floats(rows, length, 3), floats(4)], "scale": 2}
        return on_device(given)

    def shapes(rows, length):
        return {"tokens": (rows, length), "pair": [(rows, length, 3), (4,)], "scale": None}

    model = as_module(Keyworded())
    ends = {"min_shapes": shapes(2, 2), "max_shapes": shapes(30, 30)}
    return model, torch2trt(model, arguments(3, 4), plugins=False, **ends), arguments


def test_fresh_inputs_span_the_range_and_disturb_nothing(keyworded):
    model, converted, _ = keyworded
    state, seen = torch.get_rng_state(), list(model.calls)
    report = verify(model, converted)
    assert report, report
    assert torch.equal(state, torch.get_rng_state()) and model.calls == seen
    calls = report.to_dict()["calls"]
    shapes = [tuple(call["shapes"][0][:2]) for call in calls]
    assert shapes[:3] == [(3, 4), (2, 2), (30, 30)] and len(set(shapes)) == 6 and all(call["agrees"] for call in calls)
    assert any(rows != length for rows, length in shapes[3:])
    assert report.to_dict() == verify(model, converted).to_dict()


def test_given_inputs_are_left_alone_and_their_new_values_compared(keyworded):
    model, converted, arguments = keyworded
    given = arguments(5, 2)
    before = given["pair"][1].clone()
    with torch.inference_mode():
        report = verify(model, converted, given)
    assert report and torch.equal(given["pair"][1], before) and "_after" in figures(report, 2)["name"]


def test_a_model_that_remembers_its_calls_agrees_with_no_engine():
    class Smoothing(nn.Module):
        def __init__(self):
            super().__init__()
            self.frames = collections.deque(maxlen=3)

        def forward(self, x):
            self.frames.append(x)
            return -sum(self.frames)

    model = Smoothing()
    report = verify(model, convert(torch.neg, floats(3)), [on_device(floats(3))])
    assert not report and "frames" in str(report) and not model.frames


def test_a_dataset_is_compared_item_by_item():
    converted, dataset = convert(torch.neg, floats(3), max_batch_size=12), ListDataset()
    for length in range(1, 13):
        dataset.insert([on_device(floats(length))])
    assert [call["agrees"] for call in verify(torch.neg, converted, dataset).to_dict()["calls"]] == [True] * 12
    report = verify(lambda x: x if len(x) == 11 else -x, converted, dataset)
    assert not report and "1 of 12 calls" in str(report) and "inputs[10]: 11 " in str(report)


def test_mistakes_are_explained(keyworded):
    model, converted, arguments = keyworded
    mistakes = [
        ((converted, model), TypeError, r"Write verify\(model, converted\)"),
        ((converted, converted), TypeError, "model must be the PyTorch module"),
        ((model, TRTModule()), ValueError, "has no engine"),
        ((model, converted, floats(3)), TypeError, r"Write \[x\]"),
        ((model, converted, ListDataset()), ValueError, "empty dataset"),
        ((model, converted, arguments(31, 2)), ValueError, r"the engine takes float32\[2..30"),
        ((model, converted, {**arguments(2, 2), "scale": 3}), ValueError, "built into the engine"),
        (
            (model, converted, {**arguments(2, 2), "tokens": torch.full((2, 2), 11, device=DEVICE)}),
            IndexError,
            "out of range",
        ),
        ((nn.Sequential(nn.Dropout()), converted), ValueError, r"model.eval\(\)"),
    ]
    for given, kind, text in mistakes:
        with pytest.raises(kind, match=text):
            verify(*given)


def test_shapes_between_meet_the_conditions():
    def pairs(x, y):
        return x.view(-1, 4).sum(1) + y

    converted = convert(pairs, floats(8), floats(2), min_shapes=[(8,), (2,)], max_shapes=[(400,), (100,)])
    across = random_calls.shapes_across(engine_of(converted).signature, ties_axes=False)
    assert len(across) > 3 and all(x == 4 * y for (x,), (y,) in across.values())


def test_fresh_values_are_ones_that_the_model_takes(against):
    table, seen = on_device(floats(200)), []

    def model(x, tokens, kinds):
        return x.log() + table[tokens] + table[:2].gather(0, kinds)

    def engine(*inputs):
        seen.append(inputs)
        return model(*inputs)

    assert against(model, engine, torch.ones(99), *torch.zeros(2, 99, dtype=torch.long), given=False)
    x, tokens, kinds = seen[-1]
    assert x.min() >= 0 and tokens.max() > 2 and kinds.max() == 1


def test_an_index_is_checked_before_it_reaches_a_device():
    """The CPU's tensors pose as a GPU's."""
    calls = []

    class Device(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            calls.extend(op for given in args[:1] if given is x)
            return op(*args, **(kwargs or {}))

    x, good, bad = floats(3, 2), torch.tensor([2, 0]), torch.tensor([0, 3])
    uses = [
        lambda i: x[i],
        lambda i: F.embedding(i, x),
        lambda i: x.gather(0, i[None]),
        lambda i: x.index_fill_(0, i, 1),
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(indices, "_is_unchecked", lambda _: True)
        for use in uses:
            with Device(), indices.IndexGuard():
                with pytest.raises((IndexError, RuntimeError), match="out of"):
                    use(bad)
                assert not calls
                use(good)
            assert calls.pop()
            calls.clear()


def test_nothing_compared_is_false(against):
    def refusing(x):
        raise ValueError("no such image")

    reports = [
        against(refusing, torch.neg, floats(3), given=False),
        against(lambda x: x[x > 9], lambda x: x[x > 9], floats(3), rows=True),
        against(lambda x: x * torch.nan, lambda x: x * torch.nan, floats(3)),
    ]
    assert not any(reports) and all("nothing was compared" in str(report) for report in reports)
    assert "no such image" in str(reports[0])


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_and_infinities_must_match(against, precision, value):
    def spoilt(x):
        return x.masked_fill(x == x.max(), value)

    x = floats(500)
    assert against(spoilt, spoilt, x, precision=precision)
    for report in (against(*pair, x, precision=precision) for pair in [(spoilt, torch.clone), (torch.clone, spoilt)]):
        assert not report and figures(report)["non_finite"] == 1 and json.dumps(report.to_dict(), allow_nan=False)


def test_another_shape_dtype_or_nesting_and_a_failing_engine_differ(against):
    def failing(x):
        if not x.all():
            return x
        raise IndexError("An index is out of range")

    x = floats(4)
    assert "is float32[3], where eager gives float32[4]" in str(against(torch.neg, lambda x: -x[:3], x))
    assert "is float16[4]" in str(against(torch.neg, lambda x: -x.half(), x))
    assert "DIFFERS" in str(against(lambda x: (x, x), lambda x: (x,), x))
    report = against(torch.neg, failing, x * 0, given=False)
    assert not report and "NOT VERIFIED" in str(report) and "An index is out of range" in str(report)


def test_a_refusal_counts_against_the_engine_only_on_the_users_inputs(monkeypatch):
    """Eager gets by with a mask of another batch, as transformers does with one that is all ones."""

    def engine(x, mask):
        if len(mask) != len(x):
            raise IndexError("An index is out of range")
        return -x

    ports = [Input(name, torch.float32, (1, 4), (50, 4), (50, 4)) for name in ("x", "mask")]
    signature = Signature(ports, [Output("y", torch.float32)], *map(Structure.from_schema, ([0, 1], 0)))
    converted = standing_in(monkeypatch, engine, signature)
    report = verify(lambda x, mask: -x, converted)
    assert report and "agrees with eager in 5 calls" in str(report) and "refuses these random values" in str(report)
    assert not verify(lambda x, mask: -x if len(x) in (1, 50) else x, converted)
    report = verify(lambda x, mask: -x, converted, on_device([floats(2, 4), floats(1, 4)]))
    assert not report and "fails where eager does not" in str(report)


def test_the_tolerance_fits_the_precision_and_the_values(against):
    x = floats(8, 8)
    assert not against(torch.sin, lambda x: x.sin() * 1.001, x)
    assert against(torch.sin, lambda x: x.sin() * 1.001, x, precision="half")
    assert not against(lambda x: x * 1e-9, lambda x: x * 2e-9, x)
    assert not against(lambda x: x.masked_fill(x > 0, -1e9), lambda x: (x * 1.1).masked_fill(x > 0, -1e9), x)
    assert against(lambda x: (x * 0.1 + 100.5) - 100.5, lambda x: x * 0.1, x / 100)


def test_rounding_is_measured_through_new_tensors_and_choices(against):
    def model(x):
        y = (x * 0.1 + 100.5) - 100.5
        return y[torch.arange(len(x), device=x.device)][x > 0].topk(5).values

    assert against(model, lambda x: (x * 0.1).topk(5).values, floats(20) / 100)


def test_no_precision_excuses_a_result_that_is_lost(against):
    def amplified(x):
        return (x @ x * 1e4).sin()

    report = against(amplified, torch.zeros_like, floats(9, 9), precision="int8")
    assert not report and "a fault could hide" in str(report)


def test_a_shifted_grid_is_found_in_half(against):
    def warp(shift):
        grid = F.affine_grid(on_device(torch.eye(2, 3))[None] * 0.9, [1, 1, 4, 2000], align_corners=False)
        return lambda x: F.grid_sample(x, grid + shift, align_corners=False)

    assert not against(warp(0), warp(1 / 2000), floats(1, 1, 4, 2000), precision="half")


NUDGE = torch.tensor([0, 1e-6, 0])
AFTER_A_CHOICE = {
    "argmax": lambda y: y.argmax(1),
    "max": lambda y: y.max(1, keepdim=True).indices.int(),
    "topk": lambda y: y.topk(1).indices,
    "a transposed mask": lambda y: y.argmax(1).view(2, 2).t(),
    "a flipped mask": lambda y: F.interpolate(y.argmax(1).float().view(1, 1, 4), 4).flip(2).byte(),
    "a palette": lambda y: torch.tensor([0.5, 7.5, 3.5], device=y.device)[y.argmax(1)],
    "a threshold": lambda y: y[:, 1] > y[:, 0],
}


@pytest.mark.parametrize("head", AFTER_A_CHOICE.values(), ids=list(AFTER_A_CHOICE))
def test_near_ties_are_told_from_wrong_labels_one_by_one(against, head):
    x = torch.tensor([[0.3, 0.3 - 1e-7, 0.1], [0.3, 0.3 - 1e-7, 0.1], [0.3, 0.29, 0.1], [0.1, 0.2, 0.3]])
    error = on_device(NUDGE.repeat(4, 1))
    report = against(lambda x: head(x.sin()), lambda x: head(x.sin() + error), x)
    assert report and counts(report) == (2, 2)
    error[2, 1] = 0.02
    report = against(lambda x: head(x.sin()), lambda x: head(x.sin() + error), x)
    assert not report and counts(report) == (3, 2)


@pytest.mark.parametrize("name", ["argmax", "a transposed mask", "a palette"])
def test_a_near_tie_excuses_only_its_own_labels(against, name):
    x, head = torch.tensor([[0.3, 0.3 - 1e-7, 0.1]] * 4), AFTER_A_CHOICE[name]
    assert counts(against(lambda x: head(x.sin()), lambda x: head(-x), x)) == (4, 0)


def test_ties_may_come_in_any_order_only_where_eager_says_so(against):
    def last_first(x):
        return len(x) - 1 - x.flip(0).sort(descending=True, stable=True).indices

    x = (floats(400) * 2).round()
    assert against(lambda x: x.topk(150).indices, lambda x: last_first(x)[:150], x)
    assert against(lambda x: x.argsort(descending=True), last_first, x.long())
    assert against(lambda x: x.topk(150).indices // 3, lambda x: last_first(x)[:150] // 3, x)
    assert against(lambda x: tuple(x.topk(9, sorted=False)), lambda x: tuple(x.topk(9)), floats(400))
    assert not against(lambda x: x.topk(9).indices, lambda x: x.argmax().repeat(9), x)
    assert not against(lambda x: x.topk(9).indices, lambda x: x.topk(9).indices + 400, x)
    assert not against(lambda x: x.sort(descending=True, stable=True).indices, last_first, x)
    assert not against(torch.argmax, lambda x: last_first(x)[0], x, precision="half")


RACES = {
    "scatter": lambda y, places, x: y.scatter(0, places, x),
    "index_copy_": lambda y, places, x: y.index_copy_(0, places, x),
    "index_put": lambda y, places, x: y.index_put((places,), x),
    "put": lambda y, places, x: y.put(places, x),
    "unpool": lambda y, places, x: F.max_unpool2d(x.view(1, 4, 4), places.view(1, 4, 4), 2).flatten() + y,
}


@pytest.mark.parametrize("write", RACES.values(), ids=list(RACES))
def test_either_of_two_writes_may_win_and_nothing_else(against, write):
    def model(places, x):
        return write(x.new_zeros(64), places, x)

    inputs = torch.arange(16) // 2, floats(16)
    assert against(model, lambda places, x: model(places.flip(0), x.flip(0)), *inputs)
    assert not against(model, lambda places, x: model(places, x.roll(2)), *inputs)


def test_a_count_of_near_ties(against):
    x = torch.full((900,), 0.3)
    assert against(lambda x: (x.sin() > x.sin().mean()).sum(), lambda x: x.new_tensor(430).long(), x)
    assert not against(lambda x: (x > 0).sum(), lambda x: (x > 0).sum() - 1, x)


def kept(x, threshold=0.5):
    scores = x.sin().sort(descending=True)
    return scores.values[scores.values > threshold], scores.indices[scores.values > threshold]


ROW_FAULTS = {
    "a lost row": lambda y: y[1:],
    "a lost last row": lambda y: y[:-1],
    "a repeated row": lambda y: torch.cat([y, y[-1:]]),
    "another order": lambda y: y.flip(0),
    "no rows": lambda y: y[:0],
    "other values": lambda y: y + 1,
}


def test_a_row_at_a_threshold_may_come_or_go(against):
    x = torch.cat([floats(20) / 2, torch.tensor([0.5]).asin()])
    reports = [against(kept, lambda x, step=step: kept(x, 0.5 + step), x, rows=True) for step in (1e-6, -1e-6)]
    assert all(reports) and sorted(map(counts, reports)) == [(0, 0), (1, 1)]


@pytest.mark.parametrize("fault", ROW_FAULTS.values(), ids=list(ROW_FAULTS))
def test_wrong_rows_are_found(against, fault):
    report = against(kept, lambda x: tuple(map(fault, kept(x))), floats(20) / 2, rows=True)
    assert not report and "DIFFERS" in str(report)


@needs_half
@pytest.mark.parametrize("options", [{}, {"fp16_mode": True}], ids=["float32", "half"])
def test_a_detector(options):
    ops = pytest.importorskip("torchvision.ops")

    def detect(x, head, overlap=0.3):
        y = head(x).sigmoid()
        scores, places = y[:, 4].topk(100)
        boxes = torch.cat([y[places, :2], y[places, :2] + y[places, 2:4] / 8], 1)
        best = ops.nms(boxes, scores, overlap)
        return boxes[best], scores[best], places[best]

    model = as_module(Net(detect, head=nn.Linear(16, 5)))
    converted = convert(model, floats(600, 16), **options)
    report = verify(model, converted)
    assert report, report
    assert not verify(
        as_module(Net(lambda x, head: detect(x, head, 0.6), head=model.head)), converted, [floats(600, 16)]
    )


def test_made_up_inputs_stay_within_the_limits():
    model = as_module(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))
    converted = convert(model, floats(4, 8) / 1000, fp16_mode=True)
    engine_of(converted).signature.limits = {"input_0": Limit(0.01)}
    report = verify(model, converted)
    assert report and all(call["agrees"] for call in report.to_dict()["calls"]), report


@pytest.mark.rtx
def test_an_onnx_layer_that_the_evaluator_lacks_is_explained():
    pytest.importorskip("onnx")
    pool = nn.MaxPool2d(3, 2, ceil_mode=True)
    with pytest.raises(RuntimeError, match=r"(?s)cannot be verified here.*use_onnx.*MaxPool") as caught:
        verify(pool, convert(pool, floats(1, 4, 8, 8), use_onnx=True))
    assert caught.type is RuntimeError


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.tags, self.pictures, self.text = set(), [], ""
        self.feed(report._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            kind, data = dict(attributes)["src"].split(",")
            assert kind == "data:image/png;base64"
            self.pictures.append(base64.b64decode(data))

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_and_the_table_is_ascii():
    name = '<script>"größe"</script>'
    model = as_module(nn.Sequential())
    model.add_module("<u>part", Net(torch.abs))
    converted = convert(torch.neg, floats(9, 9), output_names=[name])
    model.__name__ = "<i>net\x1b"
    report = verify(model, converted)
    page = Page(report)
    assert not page.tags & {"script", "u", "i"} and all(text in page.text for text in (name, "<u>part", "<i>net"))
    assert str(report).isascii() and "\x1b" not in str(report) and r"gr\xf6\xdfe" in repr(report)


def test_labels_reasons_and_file_names_stay_text(against):
    markup = '</td><b onload="x">$a$</b>'

    def refusing(x):
        raise ValueError(markup)

    names = {"torch": torch}
    exec(compile("def model(x): return x.sin()", f"{markup}.py", "exec"), names)
    for model, given in (refusing, False), (names["model"], True):
        report = against(model, torch.neg, floats(9, 9), given=given)
        assert markup in Page(report).text and "<b onload" not in report._repr_html_()


def test_pictures_show_a_single_wrong_pixel(against):
    image = pytest.importorskip("PIL.Image")

    def spoilt(x):
        mask = x > 0
        mask[1, 333, 501] ^= True
        return mask, x[0, 0, :5]

    page = Page(against(lambda x: (x > 0, x[0, 0, :5]), spoilt, torch.randn(2, 400, 600).round() + 0.5))
    ours, theirs, difference = (image.open(io.BytesIO(png)) for png in page.pictures)
    assert ours.size == theirs.size == difference.size == (200, 134)
    assert sorted(difference.getcolors())[0] == (1, difference.getpixel((167, 111)))
    assert "output_0[1, :, :]" in page.text and "output_1 on inputs, where it differs most" in page.text
