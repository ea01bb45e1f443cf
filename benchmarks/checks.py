"""Measures what the check of a call's inputs costs: the same engine, with its limits and without."""

import argparse
import copy
import statistics
import time
from dataclasses import replace
from functools import partial

import torch
from torch import nn

import torch2trt
import workloads
from timing import with_a_synchronise
from torch2trt.trt_module import engine_of

ROUNDS, CALLS_IN_A_ROW = 15, 100


def whole_model(form):
    instance = workloads.whole_model(*form)
    return instance.model.float(), instance.x.float()


def head():
    instance = workloads.head(*workloads.HEADS[0])()
    return instance.model, instance.x


WORKLOADS = {
    "ReLU of 8 values": lambda: (nn.ReLU(), torch.randn(1, 8).cuda()),
    "Bilinear + argmax by layers": head,
    **{name: partial(whole_model, form) for name, form in workloads.MODELS.items()},
}


def in_a_row(function, x):
    """Calls overlap, so this is the time for each in a loop that waits only at its end."""
    start = time.perf_counter()
    for _ in range(CALLS_IN_A_ROW):
        function(x)
    torch.cuda.synchronize()
    return [(time.perf_counter() - start) * 1e6 / CALLS_IN_A_ROW]


def compared(clock, checked, unchecked, x):
    times = {checked: [], unchecked: []}
    for _ in range(ROUNDS):  # in turns, so that a drift in the clocks falls on both
        for module, own in times.items():
            own += clock(module, x)
    with_check, without = map(statistics.median, times.values())
    return (
        f"{with_check:.1f} us against {without:.1f} ({with_check - without:+.1f} us, {with_check / without - 1:+.1%})"
    )


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""], help="parts of the workloads' names")
    parts = parser.parse_args().names
    for name in (name for name in WORKLOADS if any(part in name for part in parts)):
        torch.manual_seed(0)
        model, x = WORKLOADS[name]()
        checked = torch2trt.torch2trt(model, [x], fp16_mode=True, plugins=False)
        unchecked = copy.deepcopy(checked)
        engine_of(unchecked).signature = replace(engine_of(checked).signature, limits={})
        torch.testing.assert_close(checked(x), unchecked(x), rtol=0, atol=0)
        print(f"{name}, {engine_of(checked).signature.limits['input_0']}")
        print(f"  one call and a synchronise: {compared(with_a_synchronise, checked, unchecked, x)}")
        print(f"  calls in a row: {compared(in_a_row, checked, unchecked, x)}", flush=True)


if __name__ == "__main__":
    main()
