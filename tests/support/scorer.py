"""One small engine with nested inputs and outputs and a dynamic batch, built once for the tests of the runtime."""

import functools
import io

import torch

from support import convert, floats, on_device
from torch2trt import TRTModule

UPSTREAM_04_KEYS = ("engine", "input_names", "output_names")
UPSTREAM_05_KEYS = (*UPSTREAM_04_KEYS, "input_flattener", "output_flattener")


def model(x, extra):
    scores = x * extra["gain"] + extra["offset"]
    return {"scores": scores, "best": (scores.argmax(1), None)}


def arguments(batch=2):
    return on_device([floats(batch, 5), {"offset": floats(batch, 5), "gain": 2}])


@functools.lru_cache(maxsize=None)
def built():
    return convert(model, *arguments(), max_batch_size=4, input_names=["x", "offset"], output_names=["label", "scores"])


def saved_and_read(module):
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    file.seek(0)
    # Torch 2.1 cannot read a bytearray, upstream's type for the engine, with weights_only.
    return torch.load(file, weights_only=torch.__version__ >= "2.6")


def loaded(state):
    module = TRTModule()
    module.load_state_dict(state)
    return module
