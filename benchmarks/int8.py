"""INT8 beside half precision: how many of eager's top classes it keeps, and its time. Name models, or get both."""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
import torchvision

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
import torch2trt
from resnet_segmenter import normalized
from timing import on_the_gpu

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZE, BATCH = 224, 32
CALIBRATED_CROPS, COMPARED_CROPS = 8, 192  # of each photograph
ENGINES = {
    "INT8": {"int8_mode": True},
    "INT8-1%": {"int8_mode": True, "int8_tolerance": 0.01},
    "INT8-all": {"int8_mode": True, "int8_tolerance": 1},
    "half": {},
    "half-unwidened": {"widen_sums": False},
}


def trained(name):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = torchvision.models.get_model(name)
    model.load_state_dict(load_file(hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors")))
    return model


def photographs():
    """Those that calibration takes crops of, and others."""
    from skimage import color, data

    seen = [data.chelsea(), data.astronaut(), data.coffee(), data.rocket(), data.stereo_motorcycle()[0]]
    unseen = map(color.gray2rgb, (data.camera(), data.coins(), data.clock(), data.brick()))
    return [list(map(torch.tensor, each)) for each in (seen, [*unseen, data.immunohistochemistry()])]


def crops(photographs, count):
    """Squares of 60% to 100% of the shorter side, half of them mirrored."""
    made = []
    for image in (normalized(pixels).to(DEVICE) for pixels in photographs):
        for number in range(count):
            side = int(min(image.shape[2:]) * (0.6 + 0.4 * torch.rand(())))
            top, left = (int(torch.randint(length - side + 1, ())) for length in image.shape[2:])
            square = image[..., top : top + side, left : left + side]
            crop = F.interpolate(square, SIZE, mode="bilinear", antialias=True)
            made.append(crop.flip(3) if number % 2 else crop)
    return torch.cat(made)


def print_layers(converted, *inputs):
    """Each layer's time, the types that it reads and writes, and what was fused into it."""
    inspector = converted.engine.create_engine_inspector()
    details = inspector.get_engine_information(torch2trt.trt.LayerInformationFormat.JSON)
    times = {layer.name: layer.milliseconds * 1000 for layer in converted.profile(*inputs).layers}
    for layer in json.loads(details, strict=False)["Layers"]:
        ends = ([x["Format/Datatype"] for x in layer[end]] for end in ("Inputs", "Outputs"))
        types = " -> ".join(",".join(map(_type_in, formats)) for formats in ends)
        name = layer["Name"].replace("aten.", "").replace("torch2trt.", "").replace(".default", "")
        print(f"  {times.get(layer['Name'], 0):7.1f} us  {types:20} {name[:200]}", flush=True)


def _type_in(description):
    return next((name for name in ("int8", "fp16", "half", "fp32", "float") if name in description.lower()), "?")


@torch.no_grad()
def measure(name, model, seen, unseen, engines):
    torch.manual_seed(0)
    model, calibration = model.to(DEVICE).eval(), crops(seen, CALIBRATED_CROPS)
    compared = {"other crops": crops(seen, COMPARED_CROPS), "other photographs": crops(unseen, COMPARED_CROPS)}
    wanted = {kind: torch.cat(list(map(model, images.split(BATCH)))) for kind, images in compared.items()}
    sample = calibration[:BATCH]
    for engine in engines:
        options, start = {**ENGINES[engine], "fp16_mode": True, "for_profiling": True}, time.perf_counter()
        data = {"int8_calib_dataset": calibration} if "int8_mode" in options else {}
        converted = torch2trt.torch2trt(model, [sample], **options, **data)
        print(f"{name}, {engine}: converted in {time.perf_counter() - start:.0f} s", flush=True)
        run = converted if DEVICE == "cuda" else torch2trt.reference(converted)
        for kind, images in compared.items():
            got, want = torch.cat(list(map(run, images.split(BATCH)))), wanted[kind]
            kept, error = (got.argmax(1) == want.argmax(1)).float().mean(), (got - want).square().mean().sqrt()
            print(f"  {len(images)} {kind}: {kept:.1%} of top classes kept, RMS error {error:.3f}", flush=True)
        if DEVICE == "cuda":
            print(f"  {statistics.median(on_the_gpu(converted, sample)):.0f} us for {BATCH} images", flush=True)
            print_layers(converted, sample)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", "resnet50"])
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    options = parser.parse_args()
    print("On", torch.cuda.get_device_name() if DEVICE == "cuda" else "the reference evaluator", flush=True)
    for name in options.models:
        measure(name, trained(name), *photographs(), options.engines)


if __name__ == "__main__":
    main()
