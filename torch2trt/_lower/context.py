"""The `ctx` that a user's converter is given."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Sequence

from .._capture.custom_calls import CustomCall
from .._routes import Route


@dataclass(frozen=True)
class Conversion:
    """What stays the same for all the converters in one conversion."""

    calls: Sequence[CustomCall]
    arguments: dict[str, Any]
    builder_config: Any
    is_for_this_gpu: bool
    routes: list[Route] = field(default_factory=list)


@dataclass
class ConversionContext:
    network: Any
    method_args: tuple[Any, ...]
    method_kwargs: dict[str, Any]
    method_return: Any
    method_str: str
    torch2trt_kwargs: dict[str, Any]
    builder_config: Any
    logger: Any
    _submodule: str
    lock: bool = True  # calls made by a converter are never converted themselves

    def current_module_name(self) -> str:
        return self._submodule

    def current_module(self) -> Any:
        model = self.torch2trt_kwargs["module"]
        return model.get_submodule(self._submodule) if self._submodule else model
