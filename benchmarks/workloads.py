"""What compare.py times, against whom, and how each result is checked first."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import models
from models import DEVICE, Instance, Model, best, labels

COMPILED = ("torch.compile", "reduce-overhead")
BUILT_PEERS = ("ONNX", "ONNX graph", "upstream")
PEERS = (*BUILT_PEERS, *COMPILED, "bare layers", "eager")
EXACT = ("torch2trt", "engine", "eager")  # the others' differing labels are counted and shown


@dataclass
class Workload:
    section: str
    contenders: tuple
    make: object
    needs: tuple = ()  # packages that torch2trt does not

    @property
    def is_timed_on_the_gpu(self):
        """The others are one call and a synchronise, on the host's clock."""
        return self.section in ("head", "topk", "other")


def operation(model, inputs, remark):
    """`remark` takes the contender, its result and eager's, and raises if they disagree."""
    inputs = tuple(x.to(DEVICE) for x in inputs)
    return Instance(model.eval(), [inputs], lambda contender, got: {"check": remark(contender, got[0], model(*inputs))})


def label_op(body, shape, dtype=torch.float16, tail=labels):
    def remark(contender, got, wanted):
        differing = int((got != wanted).sum())
        assert differing <= (0 if contender in EXACT else got.numel() // 100), f"{differing} labels differ"
        return f"{differing} labels differ"

    return operation(Model(body, tail), [torch.randn(shape).to(dtype)], remark)


def head(shape, size, dtype=torch.float16, tail=labels, **options):
    return partial(label_op, nn.Upsample(size, **{"mode": "bilinear", **options}), shape, dtype, tail)


def topk(shape, k):
    x = torch.randn(shape).to(DEVICE)

    def remark(contender, got, wanted):
        assert torch.equal(got[0], wanted[0]) and torch.equal(x.gather(-1, got[1].long()), got[0])
        return "equal"

    return operation(Model(nn.Identity(), partial(best, k=k)), [x], remark)


def equal(contender, got, wanted):
    torch.testing.assert_close(got, wanted)
    return "equal"


def values_op(body, shape):
    return operation(Model(body), [torch.randn(shape)], equal)


def nms(count, classes):
    """As a detector gives them: about ten boxes around each object, and no tied scores."""
    from torchvision.ops import batched_nms

    objects = count // 10
    corners, lengths = 500 * torch.rand(objects, 2), 30 + 110 * torch.rand(objects, 2)
    owners = torch.randint(objects, (count,))
    boxes = torch.cat([corners, corners + lengths], 1)[owners] + 4 * torch.randn(count, 4)
    inputs = boxes, torch.randperm(count) / count, torch.randint(classes, (objects,))[owners]
    return operation(Model(partial(batched_nms, iou_threshold=0.5)), inputs, equal)


def whole_model(make, *arguments, needs=("torchvision",), also=()):
    contenders = "torch2trt", "unchecked", *also, *BUILT_PEERS, *COMPILED, "eager"
    return Workload("model", contenders, partial(make, *arguments), needs)


def sizes(shape):
    return "x".join(map(str, shape))


HEADS = [((1, 21, 64, 128), (512, 1024)), ((1, 19, 256, 512), (1024, 2048)), ((1, 150, 128, 128), (512, 512))]
TOPKS = [((1, 672000), 300), ((8, 50257), 50), ((32, 1000), 5)]
OTHERS = {
    "float32 bilinear + argmax, 21x64x128 to 512x1024": head(*HEADS[0], torch.float32),
    "half aligned bilinear + argmax, 21x64x128 to 512x1024": head(*HEADS[0], align_corners=True),
    "half bilinear + softmax + argmax, 21x64x128 to 512x1024": head(*HEADS[0], tail=lambda y: labels(y.softmax(1))),
    "half bilinear + argmax, 4x21x65x65 to 520x520": head((4, 21, 65, 65), (520, 520)),
    "half bilinear + argmax, 2x256x256 to 512x512": head((1, 2, 256, 256), (512, 512)),
    "half bicubic + argmax, 21x64x128 to 512x1024": head(*HEADS[0], mode="bicubic"),
    "half trilinear + argmax, 14x32x32x32 to 128x128x128": head((1, 14, 32, 32, 32), (128,) * 3, mode="trilinear"),
    **{
        f"half argmax, {sizes(shape)}": partial(label_op, nn.Identity(), shape)
        for shape in [(1, 21, 512, 1024), (1, 150, 512, 512), (8400, 80), (8, 50257), (4096, 4096)]
    },
    **{
        f"float32 topk, {k} of {sizes(shape)}": partial(topk, shape, k)
        for shape, k in [((8400, 80), 5), ((1, 8400), 300), ((256, 50257), 50), ((1, 25200), 5000), ((64, 3000), 3000)]
    },
    **{
        f"float32 {name}, 3x1080x1920 to 224x224": partial(
            values_op, partial(F.interpolate, size=(224, 224), **options), (1, 3, 1080, 1920)
        )
        for name, options in {
            "area": {"mode": "area"},
            "antialiased bilinear": {"mode": "bilinear", "antialias": True},
            "antialiased bicubic": {"mode": "bicubic", "antialias": True},
        }.items()
    },
}
WITHOUT_PLUGINS = ("no plugins", "bare layers", "eager")
# In the order of a run: the quickest to build come first.
WORKLOADS = {
    **{
        f"{sizes(shape[1:])} to {sizes(size)}": Workload(
            "head", ("torch2trt", "engine", "torch.compile", *WITHOUT_PLUGINS), head(shape, size)
        )
        for shape, size in HEADS
    },
    **{
        name: Workload("nms", ("torch2trt", "eager"), partial(nms, *form), ("torchvision",))
        for name, form in {"8,400 boxes in 80 classes": (8400, 80), "1,000 boxes in one class": (1000, 1)}.items()
    },
    **{name: Workload("other", ("torch2trt", "eager"), make) for name, make in OTHERS.items()},
    **{
        f"{k} of {sizes(shape)}": Workload("topk", ("torch2trt", *WITHOUT_PLUGINS), partial(topk, shape, k))
        for shape, k in TOPKS
    },
    "ReLU of 8 values": Workload(
        "call", ("torch2trt", "unchecked", "upstream", "eager"), partial(values_op, nn.ReLU(), (1, 8))
    ),
    "ResNet-18 + topk, 1x3x224x224": whole_model(models.resnet, (224, 224), also=("beside a thread",)),
    "U-Net + argmax, 1x3x512x512": whole_model(models.unet, (512, 512)),
    "DeepLabV3-ResNet50 + argmax, 1x3x512x1024": whole_model(models.segmenter, "deeplabv3_resnet50", (512, 1024)),
    "ViT-S/16, 1x3x224x224": whole_model(models.vit, (224, 224), needs=("timm",)),
    "BERT-base, 4x128 of 1x8 to 8x256": whole_model(models.bert, (1, 8), (4, 128), (8, 256), needs=("transformers",)),
    "YOLOv8n + NMS, 1x3x640x640": whole_model(models.yolo, (640, 640), needs=("ultralytics",)),
    "SegFormer-B0 + argmax, 1x3x512x512": whole_model(models.segformer, (512, 512), needs=("transformers",)),
    "LR-ASPP MobileNetV3 + argmax, 1x3x1024x2048": whole_model(
        models.segmenter, "lraspp_mobilenet_v3_large", (1024, 2048)
    ),
}
