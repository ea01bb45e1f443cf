"""Ways to end a segmentation model, for scores of the shape [2, classes, height, width]."""

import torch.nn.functional as F


def upsampled(x, size=(70, 101), mode="bilinear", **options):
    return F.interpolate(x, size, mode=mode, **options)


FUSED = {
    "argmax": lambda x: upsampled(x).argmax(1),
    "argmin with the axis kept": lambda x: upsampled(x, align_corners=True).argmin(-3, keepdim=True),
    "indices of max": lambda x: upsampled(x, None, scale_factor=2.7).max(1)[1],
    "indices of min": lambda x: upsampled(x, (5, 7)).min(1, keepdim=True).indices,
    "softmax": lambda x: upsampled(x).softmax(1).argmax(1),
    "log_softmax": lambda x: F.log_softmax(upsampled(x), 1).argmax(1),
    "softmax in float32": lambda x: upsampled(x).float().softmax(1).argmax(1),
    "one image": lambda x: upsampled(x)[1].argmax(0),
    "cropped": lambda x: upsampled(x)[:, :, 3:60, ::2].argmax(1),
    "classes last": lambda x: upsampled(x).permute(0, 2, 3, 1).contiguous().argmax(-1),
    "transposed and squeezed": lambda x: upsampled(x[:1]).squeeze(0).transpose(0, 1).argmax(1),
    "nearest": lambda x: upsampled(x, mode="nearest").argmax(1),
    "bicubic": lambda x: upsampled(x, mode="bicubic").argmax(1),
    "1-D": lambda x: upsampled(x[:, :, 0], 50, "linear").argmax(1),
    "3-D": lambda x: upsampled(x.unsqueeze(2), (3, 20, 30), "trilinear").argmax(1),
}
NOT_FUSED = {
    "the scores are returned too": lambda x: (y := upsampled(x), y.argmax(1)),
    "the best score is used": lambda x: tuple(upsampled(x).max(1)),
    "along the width": lambda x: upsampled(x).argmax(3),
    "over everything": lambda x: upsampled(x).argmax(),
    "some of the classes": lambda x: upsampled(x)[:, 1:].argmax(1),
    "softmax over another axis": lambda x: upsampled(x).softmax(2).argmax(1),
    "softmax over the last axis": lambda x: upsampled(x).transpose(1, 3).softmax(3).argmax(3),
    "the least probable": lambda x: upsampled(x).softmax(1).argmin(1),
    "two softmaxes": lambda x: upsampled(x).softmax(1).softmax(1).argmax(1),
    "rounded to integers": lambda x: upsampled(x).int().argmax(1),
    "sigmoid, which saturates": lambda x: upsampled(x).sigmoid().argmax(1),
    "antialiased": lambda x: upsampled(x, (4, 5), antialias=True).argmax(1),
    "a second resize": lambda x: upsampled(upsampled(x), (4, 5), "area").argmax(1),
}
