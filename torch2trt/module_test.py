"""`@add_module_test`, which files of converters written for NVIDIA's torch2trt 0.4 import."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Sequence, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


@dataclass
class ModuleTest:
    """An entry of `MODULE_TESTS`: a function that makes a module, and the arguments of its `add_module_test`."""

    module_fn: Callable[..., Any]
    dtype: Any
    device: Any
    input_shapes: Sequence[Sequence[int]]
    torch2trt_kwargs: dict[str, Any]

    def module_name(self) -> str:
        return f"{self.module_fn.__module__}.{self.module_fn.__name__}"


MODULE_TESTS: list[ModuleTest] = []


def add_module_test(
    dtype: Any, device: Any, input_shapes: Sequence[Sequence[int]], enabled: bool = True, **torch2trt_kwargs: Any
) -> Callable[[F], F]:
    """Lists a function that makes a module in `MODULE_TESTS`. Running those is up to the caller."""

    def record(module_fn: F) -> F:
        if enabled:
            MODULE_TESTS.append(ModuleTest(module_fn, dtype, device, input_shapes, torch2trt_kwargs))
        return module_fn

    return record
