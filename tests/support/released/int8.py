"""The conversion that this folder's calibration caches are for. `write.py` runs it with the released package."""

import torch
import torch.nn.functional as F
from torch import nn

import torch2trt

IMAGE = torch.arange(192.0).reshape(1, 3, 8, 8) / 4
TENSORRT = "TensorRT 8.5.2.2"  # a calibrator's table is for one version
TABLE = "stands for a calibrator's table"


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))
        self.head = nn.Conv2d(4, 2, 1)
        for weights in self.parameters():  # the same bits on every machine
            weights.data = (torch.arange(weights.numel()).reshape(weights.shape) % 7 - 2) / 8

    def forward(self, image):
        return F.interpolate(self.head(self.body(image)), image.shape[2:], mode="bilinear")


def convert(cache, **options):
    options.update(int8_mode=True, int8_calib_cache=cache, max_batch_size=4, plugins=False)
    return torch2trt.torch2trt(Segmenter().eval(), [torch.ones_like(IMAGE)], **options)


class Cropped(Segmenter):
    def forward(self, image):
        side = min(image.shape[2:])
        return super().forward(image)[..., :side, :side] / side


def convert_crop(cache, **options):
    options.update(int8_mode=True, int8_calib_cache=cache, min_shapes=[(1, 3, 4, 4)], max_shapes=[(1, 3, 16, 16)])
    return torch2trt.torch2trt(Cropped().eval(), [torch.ones_like(IMAGE)], plugins=False, **options)


class Reader(Segmenter):
    """Version 1.0.0 left each of these to torch, folded it or dropped it."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(8, 2)
        for weights in self.gru.parameters():
            weights.data = (torch.arange(weights.numel()).reshape(weights.shape) % 5 - 2) / 64

    def forward(self, image):
        torch._assert_async(image.min() >= 0)
        gains = torch.fft.rfft(torch.ones(2, device=image.device)).abs() @ torch.eye(2, device=image.device).inverse()
        rows = self.gru(super().forward(image)[0, :, :2])[0]
        return rows * gains


def convert_reader(cache, **options):
    return torch2trt.torch2trt(
        Reader().eval(), [IMAGE], int8_mode=True, int8_calib_cache=cache, plugins=False, **options
    )


def convert_padded(cache):
    model, options = Segmenter().eval(), {"int8_mode": True, "int8_calib_cache": cache, "max_batch_size": 4}
    return torch2trt.torch2trt(lambda image: model(F.pad(image, [1, 1])), [IMAGE], plugins=False, **options)


def convert_quotients(cache):
    """The release truncated a half quotient in half."""
    model, options = Segmenter().eval(), {"int8_mode": True, "int8_calib_cache": cache, "fp16_mode": True}

    def binned(image):
        scores = model(image).half()
        return [torch.div(scores, by, rounding_mode="trunc") for by in (0.3, scores + 9)], scores // 0.3

    return torch2trt.torch2trt(binned, [IMAGE], plugins=False, **options)


def convert_stretched(cache, **options):
    """The release made `7.0 * width` of this."""
    model, shapes = Segmenter().eval(), {"min_shapes": [IMAGE.shape], "max_shapes": [(*IMAGE.shape[:3], 40)]}

    def stretched(x):
        return model(F.interpolate(x, (x.shape[2], torch.sym_int(x.shape[3] * 0.7 * 10))))

    return torch2trt.torch2trt(
        stretched, [IMAGE], int8_mode=True, int8_calib_cache=cache, plugins=False, **shapes, **options
    )


def best(scores):
    return scores[scores > -1e9][:5]


def convert_head(cache):
    model = Segmenter().eval()
    return torch2trt.torch2trt(lambda x: best(model(x)), [IMAGE], int8_mode=True, int8_calib_cache=cache, plugins=False)


def warp(image):
    return F.grid_sample(image, image[:, :2].permute(0, 2, 3, 1) / 50, align_corners=False)


def convert_script(cache, **options):
    model, script = Segmenter().eval(), torch.jit.script(warp)
    options.update(int8_mode=True, int8_calib_cache=cache, plugins=False)
    return torch2trt.torch2trt(lambda image: model(script(image)), [IMAGE], **options)
