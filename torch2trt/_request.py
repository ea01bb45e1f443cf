"""The arguments of `torch2trt()`, checked."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from typing import Any, ContextManager

import torch

from . import _arguments
from ._capture import Capture, capture
from ._signature import Input
from ._structure import Structure


@dataclass(frozen=True)
class Request:
    model: Any
    structure: Structure
    samples: list[torch.Tensor]
    ports: list[Input]
    arguments: dict[str, Any]

    @staticmethod
    def of(model: Any, inputs: Any, arguments: dict[str, Any]) -> Request:
        if not callable(model):
            raise TypeError(f"module must be a torch.nn.Module or a function, not a {type(model).__name__}.")
        _arguments.check_routes(arguments["resize"], arguments["plugins"])
        structure, samples = _arguments.read_samples(inputs)
        names = _arguments.input_names(arguments["input_names"], structure, len(samples))
        shapes = {name: arguments[name] for name in ("min_shapes", "opt_shapes", "max_shapes")}
        ports = _arguments.describe_inputs(structure, samples, names, shapes, arguments["max_batch_size"])
        return Request(model, structure, samples, ports, arguments)

    @property
    def model_name(self) -> str:
        return getattr(self.model, "__name__", type(self.model).__name__)

    @property
    def device(self) -> torch.device:
        return self.samples[0].device

    def on_its_device(self) -> ContextManager[Any]:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()

    def captured(self) -> Capture:
        return capture(self.model, self.structure, self.samples, self.ports)

    def changed(self, **arguments: Any) -> Request:
        return replace(self, arguments={**self.arguments, **arguments})

    def without_plugins(self) -> Request:
        return self.changed(plugins=False, resize=self.arguments["resize"].replace("plugin", "auto"))
