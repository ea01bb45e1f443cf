"""Calls to functions that have a `@tensorrt_converter`. They run for real in eager, and are one node in a trace."""

from __future__ import annotations

import inspect
import sys
from typing import Any, Callable, ContextManager, Iterator

import torch

from ..._base.errors import ConversionError
from ..._base.trees import leaves, map_leaves
from ..._ir.converter_context import new_context
from ..._ir.custom_calls import SeenCall
from ..._ir.user_converters import Registration, registrations
from ..isolation.model_code import apart_from_model
from ..locations import Locator
from ..patching import in_this_thread, patched

Handler = Callable[[Registration, Callable[..., Any], Any, Any], Any]


def observe(registration: Registration, function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, SeenCall]:
    arguments = map_leaves(torch.Tensor, _copy, (args, kwargs))
    given = leaves(torch.Tensor, (args, kwargs))
    result = function(*args, **kwargs)
    before = leaves(torch.Tensor, arguments)
    written = {
        index: position
        for index, returned in enumerate(leaves(torch.Tensor, result))
        for position, tensor in enumerate(given)
        if returned is tensor and not torch.equal(tensor, before[position])
    }
    return result, SeenCall(registration, arguments, map_leaves(torch.Tensor, _copy, result), written)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach() if isinstance(tensor, torch.nn.Parameter) else tensor.clone()


class Interceptor:
    """Finds every name under which the model can reach a registered function, to route its calls to a handler."""

    def __init__(self, model: object, has_run: bool = False) -> None:
        self._model, self._sites = model, list(_call_sites(model))
        self._has_run, self._is_locked = has_run, False
        self._observer: Registration | None = None  # torch hands a call to a mode, which makes it a second time

    def routed_to(self, handler: Handler) -> ContextManager[None]:
        """Observers are shown the first run, which is on the samples."""
        sites = [(owner, name, entry) for owner, name, entry in self._sites if entry.is_real or not self._has_run]
        self._has_run = True

        def route(registration: Registration, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if self._is_locked or registration is self._observer:
                return function(*args, **kwargs)
            if registration.is_real:
                with patched([(self, "_is_locked", True)]):
                    return handler(registration, function, args, kwargs)
            with patched([(self, "_observer", registration)]):
                result = function(*args, **kwargs)
            self._show(registration, args, kwargs, result)
            return result

        return patched((owner, name, _wrapper(owner, name, entry, route)) for owner, name, entry in sites)

    def _show(self, observer: Registration, args: Any, kwargs: Any, result: Any) -> None:
        with patched([(self, "_is_locked", True)]), torch._C.DisableTorchFunction():
            args, kwargs, result = map_leaves(torch.Tensor, _copy, (args, kwargs, result))
            with new_context(
                method_args=args,
                method_kwargs=kwargs,
                method_return=result,
                method_str=observer.method_str,
                torch2trt_kwargs={"module": self._model},
                lock=False,
                _submodule=Locator(self._model).here().submodule,
            ) as ctx:
                try:
                    apart_from_model(observer.converter, ctx)
                except Exception as error:
                    raise ConversionError(
                        f"The converter for {observer.method_str} raised {error!r}. With is_real=False it only "
                        "observes, and has no network and no ._trt."
                    ) from error


def _wrapper(owner: Any, name: str, registration: Registration, handler: Handler) -> Any:
    held = inspect.getattr_static(owner, name)
    binding = type(held) if isinstance(held, (staticmethod, classmethod)) else None
    function = held.__func__ if binding else getattr(owner, name)
    wrapper = in_this_thread(function, lambda real, /, *args, **kwargs: handler(registration, real, args, kwargs))
    if binding:
        return binding(wrapper)
    # What did not take `self` before, such as autograd.Function.apply, must not start to.
    return staticmethod(wrapper) if isinstance(owner, type) and not hasattr(held, "__get__") else wrapper


def _call_sites(model: object) -> Iterator[tuple[Any, str, Registration]]:
    entries = registrations()
    sites = {(id(entry.owner), entry.name): (entry.owner, entry.name, entry) for entry in entries if entry.owner}
    # Methods are found through their class; a function may also have been imported or stored elsewhere.
    by_function = {id(entry.function): entry for entry in entries if not isinstance(entry.owner, type)}
    for holder in _holders(model) if by_function else ():
        for name, value in list(vars(holder).items()):
            if id(value) in by_function:
                sites.setdefault((id(holder), name), (holder, name, by_function[id(value)]))
    return iter(sites.values())


def _holders(model: object) -> list[Any]:
    submodules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
    classes = {base for module in submodules for base in type(module).__mro__ if base is not object}
    ours = ("torch", "torch2trt")
    python_modules = [
        module
        for name, module in list(sys.modules.items())
        if name.split(".")[0] not in ours and type(module) is type(sys)
    ]
    return [*python_modules, *classes, *submodules]
