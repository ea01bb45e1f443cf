"""The whole models, in float32 with random weights, and how far a result is from float32's."""

import copy
import sys
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
from random_weights import new_yolo, scenes, settle_norms, spread_yolo_scores

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CANDIDATES, PASSING, MOST_DETECTIONS, LEAST_SCORE, MOST_OVERLAP = 1000, 500, 300, 0.25, 0.45


class Model(nn.Module):
    """In parts, so that a peer can leave to PyTorch what it cannot convert.

    NVIDIA's torch2trt has neither argmax nor topk, which are in `tail`. The shapes in `cut` depend on values.
    """

    def __init__(self, body, tail=None, cut=None):
        super().__init__()
        self.body, self.tail, self.cut = body, tail or nn.Identity(), cut or nn.Identity()

    def forward(self, *inputs):
        return self.cut(self.tail(self.body(*inputs)))


class Picked(nn.Module):
    """One of a model's results."""

    def __init__(self, model, key):
        super().__init__()
        self.model, self.key = model, key

    def forward(self, *inputs):
        return self.model(*inputs)[self.key]


class Encoder(Picked):
    def forward(self, tokens, mask):
        if torch.onnx.is_in_onnx_export():
            mask = (1 - mask[:, None, None].to(self.model.dtype)) * torch.finfo(self.model.dtype).min
        return super().forward(tokens, mask)


@dataclass
class Instance:
    model: Model
    examples: list  # each is a call's inputs; all are checked, and the last is converted on and timed
    check: object  # takes the contender, and its result for each example; gives facts or raises AssertionError
    options: dict = field(default_factory=dict)  # for torch2trt()
    suits_upstream: bool = True  # NVIDIA's torch2trt converts the others only by way of ONNX
    built: dict = field(default_factory=dict)  # what contenders share

    @property
    def is_dynamic(self):
        return "min_shapes" in self.options

    def halved(self, memory_format=torch.contiguous_format):
        """As a peer runs it fastest: not even the inputs are float32, or int64."""

        def narrowed(x):
            return x.to(torch.float16, memory_format=memory_format) if x.is_floating_point() else x.int()

        model = copy.deepcopy(self.model).half().to(memory_format=memory_format)
        return replace(self, model=model, examples=[tuple(map(narrowed, inputs)) for inputs in self.examples])


def labels(scores):
    return scores.argmax(1)


def best(scores, k):
    return tuple(scores.topk(k))


def differing_labels(got, scores):
    wanted = labels(scores)
    assert got.shape == wanted.shape, f"the mask is {got.shape}"
    return float((got != wanted).float().mean())


def values_error(got, wanted):
    assert got.shape == wanted.shape, f"the result is {got.shape}"
    return float((got - wanted).abs().max() / (wanted.max() - wanted.min()))


def best_error(got, scores):
    """Near-ties may change the indices, but not the scores that they point at."""
    wanted = best(scores, 5)[0]
    gaps = torch.cat([got[0] - wanted, scores.gather(1, got[1].long()) - wanted])
    return float(gaps.abs().max() / (scores.max() - scores.min()))


def unmatched_detections(got, predictions):
    """A match has the same class, a score within 0.02 and corners within 4 pixels."""
    wanted = suppressed(candidates(predictions))
    assert len(wanted[0]) >= 5, "float32 finds too little to compare"
    rows = [
        torch.cat([boxes / 4, scores[:, None] / 0.02, classes[:, None] * 2], 1)
        for boxes, scores, classes in (got, wanted)
    ]
    is_same = ((rows[0][:, None] - rows[1]).abs() < 1).all(2)
    return float((~is_same.any(0)).sum() + (~is_same.any(1)).sum()) / sum(map(len, rows))


# What each error is a share of, and the share beyond which a conversion is broken and is not timed.
MEASURES = {
    differing_labels: ("of labels differ", 0.5),
    values_error: ("of the range", 0.05),
    best_error: ("of the range", 0.01),
    unmatched_detections: ("of detections differ", 0.5),
}


def whole(model, examples, error_of, suits_upstream=False, **options):
    examples = [tuple(x.to(DEVICE) for x in inputs) for inputs in examples]
    exact, (unit, broken) = [model.to(DEVICE).eval().body(*inputs) for inputs in examples], MEASURES[error_of]

    def error(results):
        return float(torch.tensor(list(map(error_of, results, exact))).max())  # unlike Python's, it keeps NaN

    def check(contender, results):
        own = error(results)
        assert own <= broken, f"{own:.2%} {unit}"
        return {"check": f"{own:.2%} {unit}", "error": own, "eager_half_error": eagers}

    instance = Instance(model, examples, check, {"fp16_mode": True, **options}, suits_upstream)
    half = instance.halved()
    eagers = error(half.model(*inputs) for inputs in half.examples)
    return instance


def on_images(model, size, error_of, count=2, **options):
    """At least two, since NVIDIA's torch2trt turns what it cannot convert into a constant."""
    settle_norms(model.body.to(DEVICE), scenes(4, *size).to(DEVICE))
    return whole(model, [[scenes(1, *size)] for _ in range(count)], error_of, **options)


def resnet(size):
    import torchvision

    return on_images(
        Model(torchvision.models.resnet18(), partial(best, k=5)), size, best_error, count=8, suits_upstream=True
    )


def segmenter(name, size):
    import torchvision

    body = Picked(torchvision.models.get_model(name, weights_backbone=None), "out")
    for place, layer in body.named_modules():
        if place.endswith(".bn3"):  # the end of a residual branch
            nn.init.constant_(layer.weight, 0.25)
        if getattr(layer, "use_res_connect", False):
            nn.init.constant_(layer.block[-1][1].weight, 0.1)
        if isinstance(layer, torchvision.models.segmentation.deeplabv3.ASPPPooling):
            layer[2] = nn.Identity()  # four images' averages are too alike to settle this norm
    return on_images(Model(body, labels), size, differing_labels, suits_upstream=True)


def unet(size):
    from segmenters import UNet

    return on_images(Model(UNet(widths=(32, 64, 128, 256, 512)), labels), size, differing_labels)


def segformer(size):
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    scores = Picked(SegformerForSemanticSegmentation(SegformerConfig(num_labels=150)), "logits")
    for name, parameter in scores.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.02)
    body = nn.Sequential(scores, nn.Upsample(size, mode="bilinear"))
    return on_images(Model(body, labels), size, differing_labels)


def vit(size):
    import timm

    body = timm.create_model("vit_small_patch16_224", img_size=size)
    return on_images(Model(body), size, values_error)


def bert(least, usual, most):
    from transformers import BertConfig, BertModel

    def tokens(count, length):
        lengths = torch.randint(length // 2, length, (count, 1))
        return torch.randint(30000, (count, length)), (torch.arange(length) < lengths).long()

    model = Model(Encoder(BertModel(BertConfig(), add_pooling_layer=False), "last_hidden_state"))
    shapes = {"min_shapes": [least] * 2, "opt_shapes": [usual] * 2, "max_shapes": [most] * 2}
    return whole(model, [tokens(*most), tokens(*usual)], values_error, **shapes)


def candidates(predictions):
    """The best of one image's columns, each of which has a centre, a size and a score for every class."""
    scores, classes = predictions[0, 4:].max(0)
    scores, places = scores.topk(min(CANDIDATES, len(scores)))
    boxes = predictions[0, :4].t()[places].float()  # batched_nms moves each class aside, beyond half's range
    centres, halves = boxes[:, :2], boxes[:, 2:] / 2
    return torch.cat([centres - halves, centres + halves], 1), scores.float(), classes[places]


def suppressed(found):
    from torchvision.ops import batched_nms

    passes = found[1] > LEAST_SCORE
    boxes, scores, classes = (part[passes] for part in found)
    kept = batched_nms(boxes, scores, classes, MOST_OVERLAP)[:MOST_DETECTIONS]
    return boxes[kept], scores[kept], classes[kept]


def excess_of_scores(predictions):
    """What to take from every logit, so that `PASSING` boxes pass the threshold, but no more than half of them."""
    logits = predictions[0, 4:].amax(0).logit()
    return logits.quantile(max(1 - PASSING / len(logits), 0.5)) - torch.tensor(LEAST_SCORE).logit()


def yolo(size):
    network, images = new_yolo("yolov8n.yaml").to(DEVICE), scenes(4, *size).to(DEVICE)
    scorers = spread_yolo_scores(network)
    settle_norms(network, images).fuse(verbose=False)
    excess = excess_of_scores(network(images[-1:])[0])
    for scorer in scorers:
        scorer.bias -= excess
    model = Model(Picked(network, 0), candidates, suppressed)
    return whole(model, [[image[None].clone()] for image in images], unmatched_detections)
