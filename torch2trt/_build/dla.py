"""Places layers on a Jetson's deep learning accelerator."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence

import torch

from .. import _trt
from .._base.errors import ConversionError, warn_caller
from .._capture.locations import submodule_names
from .._ir.options import Options
from .._ir.ports import Input
from .._trt import quirks
from .._trt.dla import is_dla


class NoDLA(ConversionError):
    """This machine cannot build for one."""


@dataclass(frozen=True)
class Placement:
    default: Any
    by_submodule: dict[str, Any]
    core: int
    falls_back: bool

    @staticmethod
    def of(model: Any, ports: Sequence[Input], options: Options) -> Placement | None:
        """None unless something is to run on a DLA."""
        default, given = options.default_device_type, options.device_types or {}
        for device_type in (default, *given.values()):
            if device_type is not None and getattr(device_type, "name", None) not in ("GPU", "DLA"):
                raise TypeError(f"A device type must be trt.DeviceType.GPU or trt.DeviceType.DLA, not {device_type!r}.")
        if not is_asked_for(options):
            return None
        if options.refittable:
            raise ValueError("refittable=True cannot be had with a DLA, which has no refit. Leave one of them out.")
        if is_dla(default) and any(port.dynamic_axes for port in ports):
            raise ValueError("A DLA takes only fixed shapes. Leave out min_shapes, max_shapes and max_batch_size.")
        names = submodule_names(model)
        if strangers := [type(module).__name__ for module in given if id(module) not in names]:
            raise ValueError(f"The keys of device_types must be submodules of the model, unlike {strangers}.")
        if not (options.fp16_mode or options.int8_mode or any(p.dtype == torch.float16 for p in ports)):
            warn_caller("A DLA cannot compute in float32. Pass fp16_mode=True or int8_mode=True.")
        by_submodule = {names[id(module)]: device_type for module, device_type in given.items()}
        return Placement(default, by_submodule, options.dla_core, options.gpu_fallback)

    def configure(self, builder: Any, config: Any) -> None:
        cores = getattr(builder, "num_DLA_cores", 0)
        if quirks.LACKS_DLA:
            raise NoDLA(
                f"A DLA was asked for, but {_trt.version()} supports none: NVIDIA left it out of 10.8 to 11.3. "
                "Use 10.7 or earlier, as in JetPack 6, or 11.4.1. Or leave out default_device_type and device_types."
            )
        if not cores:
            raise NoDLA(
                f"A DLA was asked for, but {_trt.version()} finds none on this machine. "
                "Leave out default_device_type and device_types."
            )
        if self.core not in range(cores):
            raise ValueError(f"dla_core is {self.core!r}, but this machine has the cores 0 to {cores - 1}.")
        config.DLA_core = self.core
        if self.default is not None:
            config.default_device_type = self.default
        if self.falls_back:
            config.set_flag(_trt.library().BuilderFlag.GPU_FALLBACK)

    def place(self, config: Any, layer: Any, submodule: str) -> None:
        if (device_type := self._chosen_for(submodule)) is not None:
            config.set_device_type(layer, device_type)

    def device_of(self, submodule: str) -> Any:
        return self.default if (chosen := self._chosen_for(submodule)) is None else chosen

    def _chosen_for(self, submodule: str) -> Any:
        """The innermost submodule that has a device type decides."""
        parts = submodule.split(".")
        found = (self.by_submodule.get(".".join(parts[:depth])) for depth in range(len(parts), -1, -1))
        return next((device_type for device_type in found if device_type is not None), None)


def is_asked_for(options: Options) -> bool:
    return any(map(is_dla, (options.default_device_type, *(options.device_types or {}).values())))
