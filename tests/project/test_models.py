"""Whole models, unedited, on other inputs than the conversion's sample."""

import contextlib
import copy

import pytest
import torch

import torch2trt
import zoo
from random_weights import scenes, settle_norms
from support import DEVICE, HAS_GPU, runner

pytestmark = pytest.mark.models
torchvision = pytest.importorskip("torchvision")
timm = pytest.importorskip("timm")
segmenters = pytest.importorskip("segmenters")

SEGMENTERS = ["deeplabv3_resnet50", "mobilenet_v2_aspp", "hrnet_w18"]
HEIGHT, WIDTH = (256, 384) if HAS_GPU else (64, 96)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def images(count=1, height=HEIGHT, width=WIDTH):
    return scenes(count, height, width).to(DEVICE)


def settled(model):
    return settle_norms(model.to(DEVICE), images(8))


def assert_differs_only_at_near_ties(mask, scores):
    assert mask.dtype == torch.int64
    assert mask.shape == scores[:, 0].shape
    assert len(mask.unique()) >= 4
    best, second = scores.topk(2, dim=1).values.unbind(1)
    differs = mask != scores.argmax(1)
    print(f"{int(differs.sum())} of {mask.numel()} labels differ; {len(mask.unique())} classes")
    assert ((best - second)[differs] <= 1e-3 * (scores.max() - scores.min())).all()


@pytest.mark.parametrize("name", SEGMENTERS)
def test_masks_in_float32(name):
    model, x = settled(getattr(segmenters, name)()), images()
    converted = torch2trt.torch2trt(model, [torch.zeros_like(x)])
    assert_differs_only_at_near_ties(runner(converted)(x), model.scores(x))


@pytest.mark.parametrize("name", SEGMENTERS)
def test_masks_in_half_precision(name):
    model, batches = settled(getattr(segmenters, name)()), images(4 if HAS_GPU else 1).split(1)
    converted = runner(torch2trt.torch2trt(model, [torch.zeros_like(batches[0])], fp16_mode=True))
    halved = copy.deepcopy(model).half()
    want, got = (torch.cat([call(x) for x in batches]) for call in (model, converted))
    with contextlib.nullcontext() if HAS_GPU else zoo.FastHalfProducts():
        in_half = torch.cat([halved(x.half()) for x in batches])
    ours, eagers = int((got != want).sum()), int((in_half != want).sum())
    print(f"{ours} of {want.numel()} labels differ, and {eagers} in eager half; {len(got.unique())} classes")
    assert got.dtype == torch.int64
    assert len(got.unique()) >= 4
    assert ours <= 2 * eagers


def test_masks_with_dynamic_batch_height_and_width():
    model = settled(segmenters.Labels(torchvision.models.get_model("lraspp_mobilenet_v3_large", weights_backbone=None)))
    shapes = {"min_shapes": [(1, 3, 33, 33)], "max_shapes": [(3, 3, 260, 390)]}
    converted = runner(torch2trt.torch2trt(model, [torch.zeros_like(images())], **shapes))
    for x in (images(1, 33, 33), images(2, 97, 150), images(3, 260, 390)):
        assert_differs_only_at_near_ties(converted(x), model.scores(x))


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2", "mobilenet_v3_small", "fcn_resnet50"])
def test_scores(name):
    options = {"weights_backbone": None, "aux_loss": True} if name.startswith("fcn") else {}
    model, x = settled(torchvision.models.get_model(name, **options)), images(2)
    got, want = runner(torch2trt.torch2trt(model, [torch.zeros_like(x)]))(x), model(x)
    scale = float((want["out"] if options else want).abs().max())
    torch.testing.assert_close(got, want, rtol=0, atol=1e-3 * scale)


@pytest.mark.parametrize("family", ["U-Net", "SegFormer", "SSDlite"])
def test_a_slice_of_the_zoo(family):
    """`python tests/zoo.py` runs all of it."""
    if family == "SegFormer":
        pytest.importorskip("transformers")
    trial = next(iter(zoo.FAMILIES[family].values()))()
    assert zoo.float32_error(trial, zoo.results(trial.model, trial)) <= zoo.FLOAT32_BOUND
