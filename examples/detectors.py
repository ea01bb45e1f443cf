"""torchvision's detectors with decoding, topk and class-wise NMS inside the engine.

Their own `forward` loops over a list of images in Python, and resizes each. These take a batch that is ready.
"""

import torch
from torch import nn
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import batched_nms, clip_boxes_to_image


class Detector(nn.Module):
    """For SSD, SSDlite and RetinaNet. The results are rows for the whole batch, and `images` says whose each is."""

    def __init__(self, model, size, candidates=400, threshold=0.05):
        super().__init__()
        self.model, self.size, self.candidates, self.threshold = model, size, candidates, threshold
        with torch.no_grad():
            sample = next(model.parameters()).new_zeros(1, 3, *size)
            (anchors,) = model.eval().anchor_generator(ImageList(sample, [size]), self.features(sample))
        self.register_buffer("anchors", anchors)

    def features(self, images):
        return list(self.model.backbone(images).values())

    def candidates_of(self, images):
        """Each image's best boxes, scores and labels."""
        head = self.model.head(self.features(images))
        logits, has_background = head["cls_logits"], hasattr(self.model, "neg_to_pos_ratio")
        scores = logits.softmax(-1)[..., 1:] if has_background else logits.sigmoid()
        classes = scores.shape[-1]
        scores, places = scores.flatten(1).topk(self.candidates)
        anchors = places // classes
        offsets = head["bbox_regression"].gather(1, anchors[..., None].expand(-1, -1, 4))
        boxes = self.model.box_coder.decode_single(offsets.flatten(0, 1), self.anchors[anchors.flatten()])
        return (
            clip_boxes_to_image(boxes, self.size).view(-1, self.candidates, 4),
            scores,
            places % classes + has_background,
        )

    def forward(self, images):
        boxes, scores, labels = self.candidates_of(images)
        owners = torch.arange(images.shape[0], device=images.device)[:, None].expand_as(labels)
        keep = scores > self.threshold
        boxes, scores, labels, owners = boxes[keep], scores[keep], labels[keep], owners[keep]
        best = batched_nms(boxes.float(), scores.float(), labels * images.shape[0] + owners, self.model.nms_thresh)
        return {"boxes": boxes[best], "scores": scores[best], "labels": labels[best], "images": owners[best]}
