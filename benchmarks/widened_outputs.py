"""Asks whether labels can bear more sums in half than floats can. The evaluator adds in half, so it needs no GPU.

It downloads trained classifiers with timm. Each error is a multiple of eager half's, over all the images.
"""

import copy
import sys
from pathlib import Path
from unittest import mock

import skimage.data
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
import torch2trt
from random_weights import scenes, settle_norms
from segmenters import UNet
from support import Net
from support.adding_in_half import adding_in_half
from torch2trt._base.trees import map_leaves
from torch2trt._driver import precautions
from torch2trt._numerics import widening

IMAGES, SIDE = 16, 160
PRODUCTS = ("aten::convolution", "aten::mm", "aten::bmm", "aten::addmm")


def trained(name, forward=lambda x, body: body(x), **options):
    names = "astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry"
    photographs = [torch.tensor(getattr(skimage.data, name)()).permute(2, 0, 1)[None] / 255 for name in names]
    crop = torchvision.transforms.RandomResizedCrop(224, (0.3, 1))
    images = [(crop(photographs[number % len(names)]) - 0.45) / 0.225 for number in range(IMAGES + 1)]
    return Net(forward, body=timm.create_model(name, pretrained=True, **options)).eval(), images


def seeded(body, forward=lambda x, body: body(x)["out"]):
    return settle_norms(Net(forward, body=body), scenes(2, SIDE, SIDE)), scenes(IMAGES + 1, SIDE, SIDE).split(1)


def class_maps(x, body):
    scores = F.conv2d(body.forward_features(x), body.fc.weight[:, :, None, None], body.fc.bias)
    return F.interpolate(scores, scale_factor=4, mode="bilinear")


def segformer():
    body = transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=19))
    return seeded(body, lambda x, body: F.interpolate(body(x).logits, x.shape[2:], mode="bilinear"))


MODELS = {
    "ResNet-18's class maps, trained": lambda: trained("resnet18.a1_in1k", class_maps, output_stride=16),
    "ResNet-50's class maps, trained": lambda: trained("resnet50.a1_in1k", class_maps, output_stride=16),
    "U-Net": lambda: seeded(UNet(), lambda x, body: body(x)),
    "SegFormer-B0": segformer,
    "DeepLabV3-ResNet50": lambda: seeded(torchvision.models.get_model("deeplabv3_resnet50", weights_backbone=None)),
    "ResNet-18, trained": lambda: trained("resnet18.a1_in1k"),
    "ViT-S/16, trained": lambda: trained("vit_small_patch16_224.augreg_in21k_ft_in1k"),
}


class LikeAGpu(TorchDispatchMode):
    """A product in half adds in float32, and one in float32 has TF32's operands."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.name() not in PRODUCTS:
            return op(*args, **(kwargs or {}))
        return op(*map_leaves(torch.Tensor, in_tf32, args), **(kwargs or {})).to(args[0].dtype)


def in_tf32(x):
    return ((x.float().contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def errors(run, images, wanted):
    """For each image: the labels that change, the RMS error, the largest, and the largest of the best five scores."""
    rows = []
    for x, want in zip(images, wanted):
        with adding_in_half(), LikeAGpu():
            got = run(x).float()
        best, error = [y.topk(min(5, y.shape[1]), 1).values for y in (got, want)], got - want
        changed = (got.argmax(1) != want.argmax(1)).float().mean()
        rows.append([changed, error.square().mean().sqrt(), error.abs().max(), (best[0] - best[1]).abs().max()])
    return torch.tensor(rows)


def converted(model, sample, aim):
    """The scores behind labels count as a result in the choice, so the model returns those."""
    chosen, choose = [], precautions.products_to_widen
    noting = mock.patch.object(precautions, "products_to_widen", lambda *args: chosen.extend(choose(*args)) or chosen)
    with noting, mock.patch.object(widening, "_GOAL", aim):
        return torch2trt.torch2trt(model, [sample], fp16_mode=True, widen_sums=bool(aim)), len(chosen)


@torch.no_grad()
def main():
    print("| Model | Products widened | Labels | On the worst image | RMS | Largest | Best five |\n" + "|---" * 7 + "|")
    for name, make in MODELS.items():
        torch.manual_seed(0)
        model, (sample, *images) = make()
        wanted, half = list(map(model, images)), copy.deepcopy(model).half()
        eagers = errors(lambda x, half=half: half(x.half()), images, wanted)
        for aim in widening._GOAL, widening._TOLERATED, None:
            module, count = converted(model, sample, aim)
            ours = errors(torch2trt.reference(module), images, wanted)
            labels, *floats = (f"{ratio:.2f}" for ratio in ours.sum(0) / eagers.sum(0))
            masks = [labels, f"{(ours / eagers)[:, 0].max():.1f}"] if wanted[0].ndim > 2 else ["", ""]
            print("|", " | ".join([name, str(count), *masks, *floats]), "|", flush=True)
            if not count:
                break


if __name__ == "__main__":
    main()
