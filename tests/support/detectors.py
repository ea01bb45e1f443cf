"""torchvision's own detector classes, made tiny, and images in which they find nothing, a little and all they can."""

import itertools

import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection import anchor_utils, faster_rcnn, fcos, mask_rcnn, retinanet, ssd, ssdlite
from torchvision.ops import MultiScaleRoIAlign

from torch2trt._base.trees import leaves

HEIGHT, WIDTH, CHANNELS, CLASSES, MOST = 32, 64, 8, 3, 6
_UNSCALED = {"image_mean": [0] * 3, "image_std": [1] * 3}
_SIZED = {"min_size": HEIGHT, "max_size": WIDTH, **_UNSCALED}


class TwoLevels(nn.Module):
    out_channels = CHANNELS

    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, CHANNELS, 8, stride=8)

    def forward(self, images):
        fine = self.patches(images)
        return {"fine": fine, "coarse": nn.functional.avg_pool2d(fine, 2) * 2}


def _anchors():
    return anchor_utils.AnchorGenerator(((14,), (30,)), ((1.0,),) * 2)


def _pool(size):
    return MultiScaleRoIAlign(["fine", "coarse"], size, sampling_ratio=2, canonical_scale=20)


def _two_stages():
    return {
        **_SIZED,
        "rpn_anchor_generator": _anchors(),
        "rpn_pre_nms_top_n_test": 12,
        "rpn_post_nms_top_n_test": 8,
        "rpn_score_thresh": 0.53,
        "rpn_nms_thresh": 0.4,
        "box_roi_pool": _pool(2),
        "box_head": faster_rcnn.TwoMLPHead(CHANNELS * 4, 16),
        "box_predictor": faster_rcnn.FastRCNNPredictor(16, CLASSES),
        "box_score_thresh": 0.5,
        "box_detections_per_img": MOST,
    }


def tiny_faster_rcnn():
    return _seeded(detection.FasterRCNN(TwoLevels(), **_two_stages()))


def tiny_mask_rcnn():
    masks = {
        "mask_roi_pool": _pool(3),
        "mask_head": mask_rcnn.MaskRCNNHeads(CHANNELS, [CHANNELS], 1),
        "mask_predictor": mask_rcnn.MaskRCNNPredictor(CHANNELS, CHANNELS, CLASSES),
    }
    return _seeded(detection.MaskRCNN(TwoLevels(), **masks, **_two_stages()))


def tiny_retinanet():
    head = retinanet.RetinaNetHead(CHANNELS, 1, CLASSES)
    head.classification_head.conv, head.regression_head.conv = nn.Identity(), nn.Identity()
    limits = {"score_thresh": 0.7, "topk_candidates": 9, "detections_per_img": MOST}
    return _seeded(
        detection.RetinaNet(TwoLevels(), CLASSES, anchor_generator=_anchors(), head=head, **limits, **_SIZED)
    )


def tiny_fcos():
    head = fcos.FCOSHead(CHANNELS, 1, CLASSES, num_convs=0)
    limits = {"score_thresh": 0.65, "topk_candidates": 9, "detections_per_img": MOST}
    return _seeded(detection.FCOS(TwoLevels(), CLASSES, anchor_generator=_anchors(), head=head, **limits, **_SIZED))


def tiny_ssdlite():
    anchors = anchor_utils.DefaultBoxGenerator([[], []], min_ratio=0.2, max_ratio=0.5)
    head = ssdlite.SSDLiteHead([CHANNELS] * 2, anchors.num_anchors_per_location(), CLASSES, nn.BatchNorm2d)
    limits = {"score_thresh": 0.55, "topk_candidates": 9, "detections_per_img": MOST}
    return _seeded(ssd.SSD(TwoLevels(), anchors, (WIDTH, HEIGHT), CLASSES, head=head, **limits, **_UNSCALED))


def _seeded(model):
    """With no biases, a black image has the same score everywhere, which is below each threshold."""
    generator = torch.Generator().manual_seed(1)
    for name, module in model.named_modules():
        if isinstance(module, (nn.Conv2d, nn.ConvTranspose2d, nn.Linear)):
            gain = 0.1 if name.endswith(("bbox_pred", "bbox_reg")) else 1.5
            module.weight.data.normal_(std=gain / module.weight[0].numel() ** 0.5, generator=generator)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
    return model.eval()


@torch.no_grad()
def images_for(model, tolerance):
    """For no detections, one, a few and the most. Rounding to half precision decides nothing in them."""
    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(shape, generator=generator)

    def is_decided(image):
        want = leaves(torch.Tensor, model([image]))
        for _ in range(12):
            got = leaves(torch.Tensor, model([image * (1 + 0.01 * noise(*image.shape))]))
            if not all(a.shape == b.shape and a.allclose(b, tolerance, tolerance) for a, b in zip(got, want)):
                return False
        return True

    def giving(counts):
        for spots in itertools.islice(itertools.cycle([1, 2, 4, 8, 16]), 300):
            is_lit = torch.randperm(HEIGHT * WIDTH // 64, generator=generator).view(HEIGHT // 8, WIDTH // 8) < spots
            image = noise(3, HEIGHT, WIDTH) * is_lit.repeat_interleave(8, 0).repeat_interleave(8, 1)
            if len(model([image])[0]["boxes"]) in counts and is_decided(image):
                return image
        raise AssertionError(f"No image gives a count in {counts}.")

    return torch.zeros(3, HEIGHT, WIDTH), giving([1]), giving(range(2, MOST)), giving([MOST])
