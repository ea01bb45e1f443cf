"""The `ctx` that a `@tensorrt_converter` is given."""

from __future__ import annotations

import contextlib
import contextvars
from typing import Any, Iterator

_current: contextvars.ContextVar[ConversionContext | None] = contextvars.ContextVar("ctx", default=None)


class ConversionContext:
    """One call of a function that has a converter. Only `torch2trt()` makes these.

    Attributes:
        network: TensorRT's network, to which the converter adds layers. `builder_config` and `logger` go with it.
        method_args: The call's arguments. A tensor computed from the inputs has its `ITensor` as `._trt`.
        method_kwargs: Its keyword arguments, likewise.
        method_return: Eager's result. The converter sets `._trt` on each of its tensors.
        method_str: The function's dotted name.
        torch2trt_kwargs: The arguments of `torch2trt()`, unknown ones included.
    """

    method_args: tuple[Any, ...]
    method_kwargs: dict[str, Any]
    method_return: Any
    method_str: str
    torch2trt_kwargs: dict[str, Any]
    network: Any = None  # an observer runs before there is one
    builder_config: Any = None
    logger: Any = None
    lock = True  # calls made by a converter are never converted themselves
    _net: Any = None
    _submodule: str
    _marked: list[Any]  # the user's own tensors, on which a helper has set `_trt`

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            "A ConversionContext cannot be made by hand: this torch2trt traces a model, and does not add layers while "
            "it runs. Call torch2trt(). A @tensorrt_converter can reach ctx.network and ctx.builder_config."
        )

    def current_module_name(self) -> str:
        """The dotted name of the submodule that made the call. The model's own is empty."""
        return self._submodule

    def current_module(self) -> Any:
        """The submodule that made the call."""
        model = self.torch2trt_kwargs["module"]
        return model.get_submodule(self._submodule) if self._submodule else model


def get_conversion_context() -> ConversionContext | None:
    """The `ctx` of the converter that is running."""
    return _current.get()


@contextlib.contextmanager
def new_context(**fields: Any) -> Iterator[ConversionContext]:
    ctx = object.__new__(ConversionContext)
    vars(ctx).update(fields, _marked=[])
    token = _current.set(ctx)
    try:
        yield ctx
    finally:
        _current.reset(token)
        for tensor in ctx._marked:  # or the next conversion would find a tensor of this network
            vars(tensor).pop("_trt", None)


def current_net() -> Any:
    """The `Net` of the converter that is running. Helpers need it, and are given only its network."""
    ctx = _current.get()
    if ctx is None or ctx._net is None:
        raise RuntimeError("This works only inside a @tensorrt_converter, on ctx.network.")
    return ctx._net
