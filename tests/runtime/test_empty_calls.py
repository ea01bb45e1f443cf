"""Calls with a length of 0 on a dynamic axis."""

import io
import pickle
import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch2trt
from support import DEVICE, HAS_GPU, Net, as_module, assert_same, convert, floats, on_device, refusal, runner
from torch2trt._ir.signature import Signature
from torch2trt._runtime import executor, profiling
from torch2trt.dataset import ListDataset
from torch2trt.trt_module import engine_of

pytestmark = pytest.mark.filterwarnings("ignore:This engine is for TensorRT-RTX")
ROWS = {"min_shapes": [(0, 4)], "max_shapes": [(6, 4)]}
TWO_TABLES = {"min_shapes": [(0, 4), (0, 4)], "max_shapes": [(6, 4), (6, 4)]}


def segment(x, conv):
    scores = F.interpolate(conv(x), scale_factor=1.7, mode="bilinear")
    return {"scores": scores, "mask": scores.argmax(1), "best": scores.flatten(1).topk(2), "note": None}


@pytest.fixture(scope="module")
def segmenter():
    model = as_module(Net(segment, conv=nn.Conv2d(3, 4, 3, stride=2)))
    return model, convert(model, floats(2, 3, 9, 9), min_shapes=[(0, 3, 7, 7)], max_shapes=[(3, 3, 20, 20)])


def assert_calls_match(model, call, *calls):
    for shapes in calls:
        inputs = on_device([floats(*shape) for shape in shapes])
        with torch.no_grad():
            assert_same(call(*inputs), model(*inputs), 1e-5)


def test_an_empty_batch_gives_eagers_shapes_and_dtypes_between_other_calls(segmenter):
    model, converted = segmenter
    shapes = [(0, 3, 9, 9), (2, 3, 9, 9), (0, 3, 12, 17), (0, 3, 12, 17), (2, 3, 9, 9), (1, 3, 7, 20)]
    assert_calls_match(model, runner(converted), *([shape] for shape in shapes))
    assert "float32[1..3, 3, 7..20, 7..20] or empty" in repr(converted)


@pytest.mark.parametrize("shape", [(0, 3, 21, 9), (0, 2, 9, 9), (1, 3, 0, 9), (0, 3, 9)])
def test_the_other_axes_are_still_checked(segmenter, shape):
    with pytest.raises(ValueError, match="but the engine takes"):
        runner(segmenter[1])(torch.zeros(shape, device=DEVICE))


def test_a_range_that_starts_at_one_refuses_an_empty_batch():
    with pytest.raises(ValueError, match="convert with min_shapes"):
        runner(convert(nn.ReLU(), floats(2, 4), max_batch_size=3))(torch.zeros(0, 4, device=DEVICE))


def test_a_checkpoint_keeps_them(segmenter):
    model, converted = segmenter
    file = io.BytesIO()
    torch.save(converted.state_dict()["signature"], file)
    signature = Signature.from_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert signature.empty_calls == engine_of(converted).signature.empty_calls
    copy = pickle.loads(pickle.dumps(converted))
    assert_calls_match(
        model, copy if HAS_GPU else lambda x: engine_of(copy).signature.empty_result([x]), [(0, 3, 8, 15)]
    )


def test_a_dataset_with_an_empty_item_converts_and_verifies():
    model, dataset = as_module(nn.Linear(4, 2)), ListDataset()
    for rows in (2, 0, 3):
        dataset.insert([floats(rows, 4).to(DEVICE)])
    converted = torch2trt.torch2trt(model, dataset)
    assert_calls_match(model, runner(converted), [(0, 4)], [(3, 4)])
    assert torch2trt.verify(model, converted, dataset)


def test_inputs_whose_lengths_are_tied_are_empty_together():
    model = lambda a, b: torch.cat([a, b], 1)  # noqa: E731
    call = runner(convert(model, floats(2, 4), floats(2, 4), **TWO_TABLES))
    assert_calls_match(model, call, [(0, 4), (0, 4)], [(3, 4), (3, 4)])
    with pytest.raises(ValueError, match="valid only where"):
        call(*on_device([floats(0, 4), floats(2, 4)]))


def test_independent_inputs_are_empty_in_any_combination():
    model = lambda a, b: a @ b.T  # noqa: E731
    call = runner(convert(model, floats(2, 4), floats(3, 4), **TWO_TABLES))
    assert_calls_match(model, call, *([(n, 4), (m, 4)] for n in (0, 5) for m in (0, 2)))


def test_a_combination_that_needs_the_engine_fails_at_the_call():
    model = lambda a, b: (a.relu(), b.relu())  # noqa: E731
    call = runner(convert(model, floats(2, 4), floats(3, 4), **TWO_TABLES))
    assert_calls_match(model, call, [(0, 4), (0, 4)])
    with pytest.raises(ValueError, match=r"input_1.shape\[0\] is 0.* input_0.shape\[0\] and input_1.shape\[0\] are 0"):
        call(*on_device([floats(2, 4), floats(0, 4)]))


def test_rows_that_a_mask_keeps_and_an_input_that_is_written_to():
    model = lambda x: x.mul_(2)[x[:, 0] > 0]  # noqa: E731
    assert_calls_match(model, runner(convert(model, floats(2, 4), **ROWS)), [(0, 4)])


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda x: x.sum(0), r"this result is not empty(.|\n)*x.sum\(0\)"),
        (lambda x: x.view(x.shape[0], -1) * 2, r"fails in eager PyTorch on an empty call(.|\n)*x.view"),
        (lambda x: None if x.shape[0] == 0 else x * 2, "another kind of result"),
        (lambda x: x.new_zeros(0) if x.numel() == 0 else x * 2, r"gives float32\[0\] on .* float32\[0, 4\]"),
        (lambda x: x * 2 if x.shape[0] > 0 else x.long(), r"gives int64\[0, 4\]"),
    ],
)
def test_conversion_refuses_a_zero_that_it_cannot_answer_as_eager_does(model, reason):
    assert re.search(reason, refusal(model, floats(2, 4), **ROWS))
    verdict = torch2trt.check(model, on_device([floats(2, 4)]), **ROWS)
    assert not verdict
    assert re.search(reason, verdict.text)


def test_a_fixed_shape_for_no_rows_cannot_pass_by_matching_the_sample():
    model = lambda x: x.new_zeros(0, 4) if x.shape[0] == 0 else x * 2  # noqa: E731
    assert "takes another path" in refusal(model, floats(2, 4), min_shapes=[(0, 4)], max_shapes=[(6, 9)])


def test_the_executor_leaves_the_engine_and_its_shapes_alone(monkeypatch):
    """On the CPU, with a context that only notes the shapes that it is given."""
    seen = []
    context = SimpleNamespace(
        dtypes={"input_0": torch.float32, "output_0": torch.float32},
        input_names=["input_0"],
        output_names=["output_0"],
        set_shapes=lambda shapes: seen.append(shapes["input_0"]) or [(shapes["input_0"], torch.float32)],
    )
    signature = engine_of(convert(torch.neg, floats(2, 4), **ROWS)).signature
    monkeypatch.setattr(executor, "Context", lambda *_: context)
    monkeypatch.setattr(
        executor.Executor, "_screened", lambda run, *_: (executor.Buffers(run._outputs, (0, False)), False)
    )
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: None, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_isCurrentStreamCapturing", lambda: False, raising=False)
    run = executor.Executor(None, signature, torch.device("cpu"))
    counts = [0, 2, 0, 0, 2, 3]
    assert [len(run([floats(count, 4)], False)) for count in counts] == counts
    assert seen == [(2, 4), (3, 4)]
    with pytest.raises(ValueError, match="runs no layers"):
        profiling.measure(run, [floats(0, 4)], True)
