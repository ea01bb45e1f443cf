"""Times DeepLabV3-ResNet50 + argmax in half precision beside eager PyTorch, once the masks have been checked."""

import argparse
import copy
import statistics
import sys
import time
from pathlib import Path

import torch

import torch2trt

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
from random_weights import scenes, settle_norms
from segmenters import deeplabv3_resnet50

HEIGHT, WIDTH = 512, 1024
ROUNDS, CALLS, WARM_UP = 5, 100, 20


def milliseconds(call, count):
    times = []
    for _ in range(count):
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1000)
    return times


def time_in_turns(calls):
    """Taking turns spreads any drift of the GPU's clock over all the contenders."""
    times = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            times[name] += milliseconds(call, WARM_UP + CALLS)[WARM_UP:]
    return times


@torch.no_grad()
def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    model = settle_norms(deeplabv3_resnet50().cuda(), scenes(2, HEIGHT, WIDTH).cuda())
    x = scenes(1, HEIGHT, WIDTH).cuda()
    start = time.perf_counter()
    converted = torch2trt.torch2trt(model, [torch.zeros_like(x)], fp16_mode=True)
    seconds = time.perf_counter() - start

    want = model(x)
    torch.backends.cudnn.benchmark = True
    half, x_half = copy.deepcopy(model).half(), x.half()
    half_last, x_last = (item.to(memory_format=torch.channels_last) for item in (copy.deepcopy(half), x_half))
    calls = {
        "eager, half": lambda: half(x_half),
        "eager, half, channels-last": lambda: half_last(x_last),
        "torch2trt, fp16_mode": lambda: converted(x),
    }
    changed = {name: float((call() != want).float().mean()) for name, call in calls.items()}
    if changed["torch2trt, fp16_mode"] > 2 * changed["eager, half"]:
        sys.exit(f"The engine changes too many labels, so it was not timed: {changed}")

    print(f"{torch.cuda.get_device_name()}, TensorRT {torch2trt.trt.__version__}, torch {torch.__version__}")
    print(f"1x3x{HEIGHT}x{WIDTH}; {len(want.unique())} classes in the mask; converted in {seconds:.0f} s\n")
    print(f"{'One call and a synchronise':<30}{'median':>10}{'90th pct':>12}  labels unlike eager float32's")
    for name, times in time_in_turns(calls).items():
        median, slow = statistics.median(times), statistics.quantiles(times, n=10)[-1]
        print(f"{name:<30}{median:>7.2f} ms{slow:>9.2f} ms  {changed[name]:.2%}")


if __name__ == "__main__":
    main()
