"""Ultralytics' own head and last steps, unedited, on a tiny backbone."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from support import DEVICE, Net, assert_same, convert, on_device, runner

pytest.importorskip("torchvision")
tasks = pytest.importorskip("ultralytics.nn.tasks")
LAYERS = {
    "nc": 3,
    "backbone": [[-1, 1, "Conv", [8, 3, stride]] for stride in (4, 2, 2)],
    "head": [[[1, 2], 1, "Detect", ["nc"]]],
}


@pytest.fixture
def yolo():
    """It finds nothing in a grey image, and more in noise the more contrast that has."""
    model = tasks.DetectionModel(LAYERS, verbose=False)
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.rand(8, 3, 64, 64))
        for scorer in model.model[-1].cv3:
            scorer[-1].bias.fill_(-1.7)
    return model.eval()


def images(*shape):
    return on_device([torch.full(shape, 0.5), torch.rand(shape), torch.rand(shape).round()])


def test_non_max_suppression_after_a_call_at_one_of_the_dynamic_shapes(yolo):
    from ultralytics.utils.nms import non_max_suppression

    model = Net(lambda x, yolo: non_max_suppression(yolo(x)), yolo=yolo).to(images(1)[0].device)
    with torch.no_grad():
        model(grey := images(1, 3, 64, 64)[0])
        run = runner(convert(model, grey, min_shapes=[(1, 3, 32, 32)], max_shapes=[(1, 3, 96, 96)]))
        counts = set()
        for x in (*images(1, 3, 64, 64), *images(1, 3, 32, 96)):
            assert_same(run(x), model(x), 1e-3)
            counts.add(len(model(x)[0]))
    assert 0 in counts and len(counts) > 2


@pytest.mark.gpu
def test_a_dynamic_model_in_half_after_a_call(yolo):
    """The bound is the model table's: over all the images, twice eager half's error. Boxes and scores go apart."""
    model = Net(lambda x, yolo: yolo(x)[0], yolo=yolo).to(DEVICE)
    in_half = copy.deepcopy(model).half()
    with torch.no_grad():
        model(noise := images(1, 3, 64, 64)[1])
        converted = convert(model, noise, min_shapes=[(1, 3, 32, 32)], max_shapes=[(1, 3, 96, 96)], fp16_mode=True)
        calls = [x for size in [(64, 64), (32, 96), (96, 96)] * 4 for x in images(1, 3, *size)]
        ours, eagers = (
            torch.cat([(run(x) - model(x)).abs() for x in calls], 2)
            for run in (runner(converted), lambda x: in_half(x.half()))
        )
    for part in slice(4), slice(4, None):
        assert ours[:, part].max() <= 2 * eagers[:, part].max()


def with_nms(yolo):
    from ultralytics.engine.exporter import NMSModel

    yolo.task, yolo.model[-1].xyxy = "detect", True
    settings = {"format": "engine", "dynamic": False, "max_det": 10, "conf": 0.25, "iou": 0.45, "agnostic_nms": False}
    return NMSModel(yolo, SimpleNamespace(**settings))


def test_the_exporters_model_with_nms(yolo):
    model = with_nms(yolo)
    run = runner(convert(model, images(2, 3, 64, 64)[1]))
    for x in images(2, 3, 64, 64):
        with torch.no_grad():
            assert_same(run(x), model(x), 1e-3)


def assert_finds_as_much(got, want):
    """In half precision, boxes near a threshold or a tie may come and go. The rest must be there."""
    got, want = (rows[rows[:, 4] > 0] / rows.new_tensor([10, 10, 10, 10, 0.2, 0.1]) for rows in (got, want))
    is_same = torch.cdist(got, want, math.inf) < 0.1
    assert int((~is_same.any(0)).sum() + (~is_same.any(1)).sum()) <= (len(got) + len(want)) // 10


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["fixed", "dynamic", "exporter's"])
def test_under_fp16_mode(yolo, way):
    from ultralytics.utils.nms import non_max_suppression

    is_dynamic = way == "dynamic"
    model = with_nms(yolo) if way == "exporter's" else Net(lambda x, yolo: non_max_suppression(yolo(x)), yolo=yolo)
    shapes = {"min_shapes": [(1, 3, 32, 32)], "max_shapes": [(1, 3, 96, 96)]} if is_dynamic else {}
    with torch.no_grad():
        model.to(DEVICE)(grey := images(1, 3, 64, 64)[0])
        converted = convert(model, grey, fp16_mode=True, plugins=None, **shapes)
        assert "precision: half" in repr(converted) or is_dynamic
        for x in images(1, 3, 32 if is_dynamic else 64, 64):
            assert_finds_as_much(runner(converted)(x)[0], model(x)[0])
