"""Peak host memory of a whole conversion, beside the ONNX route's. It needs Linux and TensorRT-RTX, and no GPU."""

import io
import multiprocessing
from functools import partial
from pathlib import Path

import tensorrt_rtx as trt
import torch
import transformers

import torch2trt
from conversion import deeplab, megabytes
from torch2trt import _trt

TARGET = "sm_86"
MODELS = {
    "BERT-base, 128 tokens": lambda: (transformers.BertModel(transformers.BertConfig()), torch.randint(999, (1, 128))),
    "DeepLabV3-ResNet50, 224x224": lambda: (deeplab(), torch.randn(1, 3, 224, 224)),
}


def by_onnx(model, inputs):
    """At its leanest: the file is freed before the build."""
    with io.BytesIO() as file:
        torch.onnx.export(model, tuple(inputs), file, opset_version=17, dynamo=False)
        builder = trt.Builder(_trt.logger())
        network = builder.create_network(0)
        parser = trt.OnnxParser(network, _trt.logger())
        assert parser.parse(file.getvalue()), parser.get_error(0)
    config = builder.create_builder_config()
    _trt.set_target(config, TARGET)
    assert builder.build_serialized_network(network, config)


class First(torch.nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return next(iter(self.body(x).values()))


ROUTES = {
    "`fp16_mode`": partial(torch2trt.torch2trt, fp16_mode=True, target=TARGET),
    "Float32": partial(torch2trt.torch2trt, target=TARGET),
    "The ONNX route": by_onnx,
}


@torch.no_grad()
def measure(name, route):
    body, x = MODELS[name]()
    model = First(body).eval()
    model(x)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")
    ROUTES[route](model, [x])
    return f"{sum(p.nbytes for p in model.parameters()) / 1e6:.0f}", f"{megabytes('VmHWM') - before:.0f}"


if __name__ == "__main__":
    print("| Model | Its weights |", " | ".join(ROUTES), "|\n" + "|---" * 5 + "|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in MODELS:
            weights, peaks = zip(*(pool.apply(measure, (name, route)) for route in ROUTES))
            print("|", " | ".join([name, weights[0], *peaks]), "|", flush=True)
