"""A process that holds contenders ready for compare.py. Each line in and out is JSON."""

import json
import os
import sys
import traceback

import torch

import timing
from contenders import CONTENDERS
from workloads import WORKLOADS

ready = {}


def prepare(name, contender):
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, False
    instance = WORKLOADS[name].make()
    function, facts = CONTENDERS[contender](instance, WORKLOADS[name].section)
    for _ in range(5):  # later calls may take another path than the first
        result = function(instance.x)
    facts["check"] = instance.check(contender, result)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function(instance.x)
    ready[name, contender] = function, instance.x
    return {**facts, "allocated_bytes": torch.cuda.max_memory_allocated() - before}


def is_ready(name, contender):
    return (name, contender) in ready


def time(name, contender):
    clock = timing.on_the_gpu if WORKLOADS[name].is_timed_on_the_gpu else timing.with_a_synchronise
    return clock(*ready[name, contender])


def machine():
    import torch2trt

    return {"gpu": torch.cuda.get_device_name(), "tensorrt": torch2trt.trt.__version__, "torch": torch.__version__}


if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print
    torch.set_grad_enabled(False)
    for line in sys.stdin:
        command, *arguments = json.loads(line)
        try:
            reply = {"prepare": prepare, "is_ready": is_ready, "time": time, "machine": machine}[command](*arguments)
        except Exception as error:
            traceback.print_exc()
            reply = {"failed": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)
