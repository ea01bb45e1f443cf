"""Shows how often INT8 keeps half precision's answers, for a pretrained ResNet-18 on scikit-image's photographs."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from skimage import data

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
import torch2trt
from resnet_segmenter import load_segmenter, normalized

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PHOTOGRAPHS = data.chelsea(), data.astronaut(), data.coffee(), data.rocket(), data.stereo_motorcycle()[0]
SIZE, CALIBRATED_CROPS, COMPARED_CROPS = 224, 8, 40  # of each photograph


def crops(count):
    """Squares of 60% to 100% of the shorter side, half of them mirrored."""
    for pixels in PHOTOGRAPHS:
        image = normalized(torch.from_numpy(pixels))
        for number in range(count):
            side = int(min(image.shape[2:]) * (0.6 + 0.4 * torch.rand(())))
            top, left = (int(torch.randint(length - side + 1, ())) for length in image.shape[2:])
            crop = F.interpolate(
                image[..., top : top + side, left : left + side], SIZE, mode="bilinear", antialias=True
            )
            yield (crop.flip(3) if number % 2 else crop).to(DEVICE)


@torch.no_grad()
def main():
    model, origin = load_segmenter(torch.randn(2, 3, SIZE, SIZE))
    model, calibration, compared = model.to(DEVICE), list(crops(CALIBRATED_CROPS)), list(crops(COMPARED_CROPS))
    print(origin, f"There are {len(compared)} crops, and {len(calibration)} others for calibration.")

    def class_and_mask(x):
        scores = model.scores(x)
        return scores.mean((2, 3)).argmax(1), F.interpolate(scores, SIZE // 4, mode="bilinear").argmax(1)

    answers = []
    for options in ({"widen_sums": False}, {"int8_mode": True, "int8_calib_dataset": calibration}):
        converted = torch2trt.torch2trt(class_and_mask, calibration[:1], fp16_mode=True, **options)
        run = converted if DEVICE == "cuda" else torch2trt.reference(converted)
        answers.append([torch.cat(parts) for parts in zip(*map(run, compared))])
    for what, half, int8 in zip(("top classes", "the masks' labels"), *answers):
        print(f"{float((half == int8).float().mean()):.1%} of {what} are kept")
    print("on", torch.cuda.get_device_name() if DEVICE == "cuda" else "the reference evaluator")


if __name__ == "__main__":
    main()
