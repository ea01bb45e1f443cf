"""torchvision's detectors, unedited, from images to final boxes."""

import itertools

import pytest
import torch

from support import as_module, assert_matches_eager, assert_same, convert, on_device, refusal, runner

pytest.importorskip("torchvision")
from torchvision.models.detection.roi_heads import paste_masks_in_image

from support import detectors

pytestmark = pytest.mark.models
TOLERANCES = {"float32": 1e-4, "half": 2e-2}


def without_pasting(model):
    """The guide's recipe."""
    model.transform.postprocess = lambda results, *sizes: results
    return model


MODELS = {
    "faster_rcnn": detectors.tiny_faster_rcnn,
    "mask_rcnn": lambda: without_pasting(detectors.tiny_mask_rcnn()),
    "retinanet": detectors.tiny_retinanet,
    "fcos": detectors.tiny_fcos,
    "ssdlite": detectors.tiny_ssdlite,
}
# Each takes seconds, so the others need a GPU. The guide's sample is Faster R-CNN, and zoo.py has all five.
EVERYWHERE = {"fcos-half-layers", "ssdlite-float32-layers"}


def cases():
    for name, precision, nms in itertools.product(MODELS, TOLERANCES, ["layers", "plugins"]):
        label = f"{name}-{precision}-{nms}"
        marks = [pytest.mark.gpu] * (label not in EVERYWHERE) + [pytest.mark.plugins] * (nms == "plugins")
        yield pytest.param(name, precision, nms == "plugins", id=label, marks=marks)


@pytest.mark.filterwarnings("error:torch2trt tries")
@pytest.mark.parametrize(("name", "precision", "uses_plugins"), list(cases()))
def test_none_one_a_few_and_the_most(name, precision, uses_plugins):
    model = MODELS[name]()
    first, *others = ([image[None]] for image in detectors.images_for(model, TOLERANCES["half"]))
    options = {"fp16_mode": precision == "half", "plugins": uses_plugins}
    assert_matches_eager(model, *first, also=others, tolerance=TOLERANCES[precision], **options)


@pytest.mark.gpu
def test_a_batch_with_its_masks_pasted_outside(plugins):
    whole, model = as_module(detectors.tiny_mask_rcnn()), detectors.tiny_mask_rcnn()
    # Twice as large, so that the model resizes them.
    found = detectors.images_for(model, TOLERANCES["half"])
    none, one, few, most = (on_device(x.repeat_interleave(2, 1).repeat_interleave(2, 2)) for x in found)
    finish = model.transform.postprocess
    converted = runner(convert(without_pasting(model), [few, most], plugins=plugins))
    resized = model.transform([few, most])[0].image_sizes
    for images in ([none, none], [none, few], [most, none], [one, most], [most, most]):
        with torch.no_grad():
            assert_same(finish(converted(images), resized, [image.shape[1:] for image in images]), whole(images), 1e-4)


def test_pasting_masks_points_to_the_guide():
    def forward(masks, boxes):
        keep = boxes[:, 2] > 0
        return paste_masks_in_image(masks[keep], boxes[keep], (9, 9))

    message = refusal(forward, torch.rand(3, 1, 4, 4), torch.tensor([[1.0, 1, 5, 5]] * 3))
    assert "paste_mask_in_image" in message
    assert "docs/guide/detection.md" in message
