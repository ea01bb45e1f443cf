"""Three segmentation models with random weights, each ending in `F.interpolate` and `argmax`."""

import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torchvision.models.segmentation.deeplabv3 import DeepLabHead


class Segmenter(nn.Module):
    def __init__(self, backbone, head):
        super().__init__()
        self.backbone, self.head = backbone, head

    def scores(self, x):
        return F.interpolate(self.head(self.backbone(x)), x.shape[2:], mode="bilinear", align_corners=False)

    def forward(self, x):
        return self.scores(x).argmax(1)


class Labels(nn.Module):
    """One of torchvision's segmentation models, which upsample their own scores."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def scores(self, x):
        return self.model(x)["out"]

    def forward(self, x):
        return self.scores(x).argmax(1)


class HRNetHead(nn.Module):
    def __init__(self, channels, classes):
        super().__init__()
        mix = nn.Conv2d(channels, channels, 1), nn.BatchNorm2d(channels), nn.ReLU(inplace=True)
        self.classifier = nn.Sequential(*mix, nn.Conv2d(channels, classes, 1))

    def forward(self, branches):
        fine, *coarse = branches
        upsampled = [F.interpolate(y, fine.shape[2:], mode="bilinear", align_corners=True) for y in coarse]
        return self.classifier(torch.cat([fine, *upsampled], 1))


def deeplabv3_resnet50():
    return Labels(torchvision.models.segmentation.deeplabv3_resnet50(weights=None, weights_backbone=None))


def mobilenet_v2_aspp():
    return Segmenter(torchvision.models.mobilenet_v2().features[:-1], DeepLabHead(320, 21))


def hrnet_w18():
    import timm

    branches = timm.create_model("hrnet_w18", features_only=True, feature_location="", out_indices=(1, 2, 3, 4))
    return Segmenter(branches, HRNetHead(18 + 36 + 72 + 144, 19))


class UNet(nn.Module):
    """In the usual form, which pads each enlarged map to the size of its skip connection."""

    def __init__(self, classes=4, widths=(16, 32, 64, 128)):
        super().__init__()
        self.downs = nn.ModuleList(map(self.stage, (3, *widths), widths))
        self.ups = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.merges = nn.ModuleList(self.stage(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], classes, 1)

    @staticmethod
    def stage(before, after):
        return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU())

    def forward(self, x):
        skips = [self.downs[0](x)]
        for down in self.downs[1:]:
            skips.append(down(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for up, merge in zip(self.ups, self.merges):
            x, skip = up(x), skips.pop()
            rows, columns = skip.shape[2] - x.shape[2], skip.shape[3] - x.shape[3]
            x = F.pad(x, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])
            x = merge(torch.cat([skip, x], 1))
        return self.head(x)
