"""A process that holds contenders ready for compare.py. Each line in and out is JSON."""

import copy
import ctypes
import gc
import json
import os
import sys
import time
import traceback
from dataclasses import replace

import torch

import timing
from contenders import CONTENDERS, converted
from workloads import BUILT_PEERS, PEERS, WORKLOADS

PROFILED_CALLS = 5
instances, ready = {}, {}


def release_memory():
    """What is freed must leave the process, or it would hide what the next step takes."""
    gc.collect()
    torch.cuda.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)


def load(name, contender):
    if name not in instances:
        torch.manual_seed(0)
        torch.backends.cudnn.allow_tf32 = False  # float32 is the oracle
        instances[name] = WORKLOADS[name].make()
        torch.backends.cudnn.allow_tf32 = True
    if WORKLOADS[name].section == "model":
        release_memory()
    return {}


def convert(name, contender):
    instance, start = instances[name], time.perf_counter()
    if WORKLOADS[name].section == "model" and contender in PEERS:
        torch.backends.cudnn.benchmark = is_torch = contender not in BUILT_PEERS
        instance = instance.halved(torch.channels_last if is_torch else torch.contiguous_format)
    ready[name, contender] = CONTENDERS[contender](instance), instance.examples
    seconds, instance = time.perf_counter() - start, None
    if WORKLOADS[name].section == "model":
        release_memory()
    return {"seconds": round(seconds, 2)}


def settled(function, inputs):
    """The result by the path that a loop takes, which is not the first call's. The next call may overwrite it."""
    for _ in range(10):
        function(*inputs)
    result = function(*inputs)
    return result.clone() if torch.is_tensor(result) else tuple(y.clone() for y in result)


def run(name, contender):
    function, examples = ready[name, contender]
    settled(function, examples[-1])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function(*examples[-1])
    torch.cuda.synchronize()
    facts = {"allocated_bytes": torch.cuda.max_memory_allocated() - before}
    if (engine := getattr(function, "engine", None)) is not None:
        facts["scratch_bytes"] = engine.device_memory_size
    return facts


def check(name, contender):
    function, examples = ready[name, contender]
    return instances[name].check(contender, [settled(function, inputs) for inputs in examples])


def clock(name, contender):
    function, examples = ready[name, contender]
    chosen = timing.on_the_gpu if WORKLOADS[name].is_timed_on_the_gpu else timing.with_a_synchronise
    return {"times": chosen(function, *examples[-1])}


def profile(name, contender):
    """Each kernel of a call, with the microseconds from the end of the one before it to its own end."""
    function, examples = ready[name, contender]
    timing.with_a_synchronise(function, *examples[-1])  # until it replays a graph again
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(PROFILED_CALLS):
            function(*examples[-1])
            torch.cuda.synchronize()
    kernels = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    kernels = sorted(kernels, key=lambda event: event.time_range.end)[-(len(kernels) // PROFILED_CALLS) :]
    ends = [kernels[0].time_range.start, *(event.time_range.end for event in kernels)]
    return {"kernels": [[round(b - a, 1), event.name[:160]] for a, b, event in zip(ends, ends[1:], kernels)]}


def convert_again(name, contender):
    """The same model, and then one in which every weight has moved, as after more training."""
    retrained, seconds = copy.deepcopy(instances[name].model), {}
    for weight in retrained.parameters():
        weight *= 1 + 0.01 * torch.randn_like(weight)
    for title, model in {"again": instances[name].model, "other weights": retrained}.items():
        start = time.perf_counter()
        converted(replace(instances[name], model=model))
        seconds[title] = round(time.perf_counter() - start, 2)
    return seconds


def machine():
    import torch2trt

    return {"gpu": torch.cuda.get_device_name(), "tensorrt": torch2trt.trt.__version__, "torch": torch.__version__}


COMMANDS = {
    command.__name__: command for command in (load, convert, run, check, clock, profile, convert_again, machine)
}

if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print
    torch.set_grad_enabled(False)
    for line in sys.stdin:
        command, *arguments = json.loads(line)
        try:
            reply = COMMANDS[command](*arguments)
        except Exception as error:
            traceback.print_exc()
            reply = {"failed": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)
