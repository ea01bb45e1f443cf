"""What compare.py times, against whom, and how each result is checked first."""

import copy
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
from random_weights import scenes, settle_norms

COMPILED = ("torch.compile", "reduce-overhead")
EXACT = ("torch2trt", "engine", "eager")  # the others' differing labels are counted and shown


class Model(nn.Module):
    """NVIDIA's torch2trt has neither argmax nor topk, so it converts `body` and leaves `tail` to PyTorch."""

    def __init__(self, body, tail):
        super().__init__()
        self.body, self.tail = body, tail

    def forward(self, x):
        return self.tail(self.body(x))


class Scores(nn.Module):
    def __init__(self, segmenter):
        super().__init__()
        self.segmenter = segmenter

    def forward(self, x):
        return self.segmenter(x)["out"]


def labels(scores):
    return scores.argmax(1)


def best(scores, k):
    return tuple(scores.topk(k))


@dataclass
class Instance:
    model: Model
    x: torch.Tensor
    check: object  # takes the contender and its result, and gives a remark or raises AssertionError
    times_conversion: bool = False


@dataclass
class Workload:
    section: str
    contenders: tuple
    make: object
    is_timed_on_the_gpu: bool = True  # otherwise one call and a synchronise, on the host's clock


def label_op(body, shape, dtype=torch.float16, tail=labels):
    model, x = Model(body, tail), torch.randn(shape).to("cuda", dtype)

    def check(contender, got):
        differing = int((got != model(x)).sum())
        assert differing <= (0 if contender in EXACT else got.numel() // 100), f"{differing} labels differ"
        return f"{differing} labels differ"

    return Instance(model, x, check)


def head(shape, size, dtype=torch.float16, tail=labels, **options):
    return partial(label_op, nn.Upsample(size, **{"mode": "bilinear", **options}), shape, dtype, tail)


def topk(shape, k):
    model, x = Model(nn.Identity(), partial(best, k=k)), torch.randn(shape).cuda()

    def check(contender, got):
        assert torch.equal(got[0], model(x)[0]) and torch.equal(x.gather(-1, got[1].long()), got[0])
        return "equal"

    return Instance(model, x, check)


def values_op(body, shape):
    model, x = Model(body, nn.Identity()), torch.randn(shape).cuda()

    def check(contender, got):
        torch.testing.assert_close(got, model(x))
        return "equal"

    return Instance(model, x, check)


def whole_model(name, height, width):
    """The weights are random, so half precision changes many labels. We may change twice as many as eager does."""
    import torchvision

    is_classifier = name == "resnet18"
    body = torchvision.models.get_model(name, **({} if is_classifier else {"weights_backbone": None}))
    exact = Model(body, partial(best, k=5)) if is_classifier else Model(Scores(body), labels)
    settle_norms(exact.cuda(), scenes(2, height, width).cuda())
    model, x = copy.deepcopy(exact).half(), scenes(1, height, width).cuda().half()
    scores = exact.body(x.float())

    def check_labels(contender, got):
        share, eagers = (float((mask != labels(scores)).float().mean()) for mask in (got, model(x)))
        bound = 2 * eagers if contender in EXACT else 0.5  # a peer is ruled out only if its conversion is broken
        assert share <= bound, f"{share:.1%} of labels differ, and {eagers:.1%} in eager half"
        return f"{share:.1%} of labels differ from float32's"

    def check_best(contender, got):
        wanted = best(scores, 5)[0]
        error = float(torch.cat([got[0] - wanted, scores.gather(1, got[1].long()) - wanted]).abs().max())
        assert error <= 0.01 * float(scores.max() - scores.min()), f"scores are off by {error:.2g}"
        return f"scores within {error:.1g} of float32's"

    return Instance(model, x, check_best if is_classifier else check_labels, "resnet" in name)


def sizes(shape):
    return "x".join(map(str, shape))


HEADS = [((1, 21, 64, 128), (512, 1024)), ((1, 19, 256, 512), (1024, 2048)), ((1, 150, 128, 128), (512, 512))]
TOPKS = [((1, 672000), 300), ((8, 50257), 50), ((32, 1000), 5)]
MODELS = {
    "ResNet-18 + topk": ("resnet18", 224, 224),
    "DeepLabV3-ResNet50 + argmax": ("deeplabv3_resnet50", 512, 1024),
    "LR-ASPP MobileNetV3 + argmax": ("lraspp_mobilenet_v3_large", 1024, 2048),
}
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
WORKLOADS = {
    **{
        f"{sizes(shape[1:])} to {sizes(size)}": Workload(
            "head", ("engine", "torch2trt", "torch.compile", *WITHOUT_PLUGINS), head(shape, size)
        )
        for shape, size in HEADS
    },
    **{
        f"{k} of {sizes(shape)}": Workload("topk", ("torch2trt", *WITHOUT_PLUGINS), partial(topk, shape, k))
        for shape, k in TOPKS
    },
    **{name: Workload("other", ("torch2trt", "eager"), make) for name, make in OTHERS.items()},
    "ReLU of 8 values": Workload(
        "call", ("torch2trt", "upstream", "eager"), partial(values_op, nn.ReLU(), (1, 8)), False
    ),
    **{
        f"{name}, 1x3x{form[1]}x{form[2]}": Workload(
            "model", ("torch2trt", "ONNX", "upstream", *COMPILED, "eager"), partial(whole_model, *form), False
        )
        for name, form in MODELS.items()
    },
}
