"""ResNet-18 with its ImageNet classifier applied at every position, upsampled, then argmax.

It is written out here because a Jetson's torch comes without torchvision, which timm needs.
"""

import torch
import torch.nn.functional as F
from torch import nn

from random_weights import settle_norms

REPOSITORY = "timm/resnet18.a1_in1k"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        shortcut = [nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x):
        y = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(y)) + self.downsample(x)).relu()


class ResNetSegmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(before, after), Block(after, after))
            for before, after in ((64, 64), (64, 128), (128, 256), (256, 512))
        )
        self.fc = nn.Linear(512, 1000)

    def scores(self, x):
        x = F.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return F.conv2d(x, self.fc.weight[:, :, None, None], self.fc.bias)

    def forward(self, x):
        return F.interpolate(self.scores(x), x.shape[2:], mode="bilinear", align_corners=False).argmax(1)


def normalized(pixels):
    """From height x width x 3 bytes to the model's input."""
    x = (pixels.float() / 255 - torch.tensor(IMAGENET_MEAN)) / torch.tensor(IMAGENET_STD)
    return x.permute(2, 0, 1)[None].contiguous()


def load_segmenter(x):
    """The model, and a sentence on where its weights came from. `x` settles the norms of seeded weights."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    torch.manual_seed(0)
    model = ResNetSegmenter()
    try:
        path = hf_hub_download(REPOSITORY, "model.safetensors")
    except Exception as error:  # which one depends on the hub client's version and its HTTP library
        settle_norms(model, x)
        return model, (
            f"Hugging Face could not be reached ({type(error).__name__}), so the weights are seeded random numbers "
            "and the masks mean nothing."
        )
    model.load_state_dict(load_file(path))
    return model.eval(), f"The weights are {REPOSITORY}, from Hugging Face."
