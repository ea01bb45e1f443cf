"""`TRTModule`, and the checkpoint format."""

from __future__ import annotations

import os
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any, Sequence

import torch

from . import _tensorrt
from ._errors import dtype_name
from ._routes import Route
from ._runtime.executor import Executor
from ._runtime.foreign import signature_of
from ._runtime.plan import Plan
from ._signature import Signature
from .flattener import Flattener

if TYPE_CHECKING:
    from ._pipeline import Built

_FORMAT_VERSION = 3
_REQUIRED_KEYS = ("engine", "input_names", "output_names")
_FLATTENER_KEYS = ("input_flattener", "output_flattener")
_KEYS = (*_REQUIRED_KEYS, *_FLATTENER_KEYS, "format_version", "signature", "built_with", "target", "routes")
_LOADING = threading.Lock()


class TRTModule(torch.nn.Module):
    """Runs a TensorRT engine on the current CUDA stream, or raises. It never falls back to PyTorch.

    `engine` is an `ICudaEngine`, a serialised engine, the path of one, or None until `load_state_dict` is called.

    Repeated calls replay a CUDA graph where that is known to be safe. Set `cuda_graphs` to False to prevent it, or to
    True to allow it beside other threads and for any engine.
    """

    cuda_graphs: bool | None = None

    def __init__(
        self,
        engine: Any = None,
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        input_flattener: Flattener | None = None,
        output_flattener: Flattener | None = None,
    ) -> None:
        super().__init__()
        self.input_names, self.output_names = input_names, output_names
        self.input_flattener, self.output_flattener = input_flattener, output_flattener
        self.engine = engine

    @property
    def engine(self) -> Any:
        """The `ICudaEngine`. With no GPU, an object that has only its `serialize()`."""
        return self._engine

    @engine.setter
    def engine(self, engine: Any) -> None:
        if isinstance(engine, (str, os.PathLike)):
            engine = Path(engine).read_bytes()
        if engine is not None and not hasattr(engine, "serialize"):
            engine = Plan(engine)
        self._engine = engine.load() if isinstance(engine, Plan) and _tensorrt.has_gpu() else engine
        self._device = torch.device("cuda", torch.cuda.current_device()) if engine and _tensorrt.has_gpu() else None
        self._executor: Executor | None = None
        self._signature: Signature | None = None
        self._built_with = ""
        self._target: str | None = None
        self._borrowed: object = None
        self.network: Any = None
        self.routes: tuple[Route, ...] = ()

    @property
    def context(self) -> Any:
        """The `IExecutionContext`."""
        return None if self._engine is None else self._prepared().share_context()

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        executor = self._executor or self._prepared()
        return executor(executor.signature.bind(inputs, named), self.cuda_graphs)

    def extra_repr(self) -> str:
        lines = []
        if self._signature:
            lines += [f"{port.name}: {port}" for port in self._signature.inputs]
            lines += [f"{port.name}: {dtype_name(port.dtype)}" for port in self._signature.outputs]
        if self._built_with:
            lines.append(f"for {self._built_with}{', not for a Jetson' if self._target else ''}")
        return "\n".join(lines)

    @classmethod
    def _from_built(cls, built: Built, keep_network: bool) -> TRTModule:
        signature = built.signature
        module = cls(
            None,
            [port.name for port in signature.inputs],
            [port.name for port in signature.outputs],
            Flattener(signature.input_structure.schema(), len(signature.inputs)),
            Flattener(signature.output_structure.schema(), len(signature.outputs) - len(signature.written_inputs)),
        )
        built_with = f"{_tensorrt.version()} on {built.target or torch.cuda.get_device_name(built.device)}"
        plan = Plan(built.plan, built_with, built.target)
        if built.target:
            module._engine = plan  # it may be for another GPU than this machine's, so it is loaded only if called
        else:
            with torch.cuda.device(built.device):
                module.engine = plan
        module._signature, module._built_with, module._target = signature, built_with, built.target
        module.routes = tuple(built.routes)
        if keep_network:
            module.network, module._borrowed = built.network, built.borrowed
        return module

    def _prepared(self) -> Executor:
        with _LOADING:
            if self._engine is None:
                raise RuntimeError("This TRTModule has no engine. Call load_state_dict() first, or pass one in.")
            if isinstance(self._engine, Plan):
                self._engine = self._engine.load()
            if self._executor is None:
                signature = self._signature or signature_of(
                    self._engine, self.input_names, self.output_names, self.input_flattener, self.output_flattener
                )
                device = self._device or torch.device("cuda", torch.cuda.current_device())
                self._executor = Executor(self._engine, signature, device)
            return self._executor

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._engine is None:
            return
        saved = {
            "engine": bytearray(self._engine.serialize()),
            "input_names": self.input_names and list(self.input_names),
            "output_names": self.output_names and list(self.output_names),
            "input_flattener": None if self.input_flattener is None else self.input_flattener.dict(),
            "output_flattener": None if self.output_flattener is None else self.output_flattener.dict(),
            "format_version": _FORMAT_VERSION,
            "signature": self._signature and self._signature.to_dict(),
            "built_with": self._built_with,
            "target": self._target,
            "routes": [dict(route._asdict()) for route in self.routes],
        }
        destination.update({prefix + key: value for key, value in saved.items()})

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        saved = {key[len(prefix) :]: value for key, value in state_dict.items() if key.startswith(prefix)}
        if saved.get("format_version", 0) > _FORMAT_VERSION:
            raise RuntimeError(
                f"This checkpoint has format version {saved['format_version']}, and this torch2trt reads up to "
                f"{_FORMAT_VERSION}. Upgrade torch2trt."
            )
        unexpected_keys.extend(prefix + key for key in saved if key not in _KEYS)
        if missing := [prefix + key for key in _REQUIRED_KEYS if key not in saved]:
            missing_keys.extend(missing)
            return
        signature = Signature.from_dict(saved["signature"]) if saved.get("signature") else None
        flatteners = [saved.get(key) and Flattener.from_dict(saved[key]) for key in _FLATTENER_KEYS]
        built_with, target = saved.get("built_with", ""), saved.get("target")
        routes = tuple(Route(**route) for route in saved.get("routes", ()))  # format 1 has none
        self.engine = Plan(saved["engine"], built_with, target)  # the last step that can fail
        self.input_names, self.output_names = saved["input_names"], saved["output_names"]
        self.input_flattener, self.output_flattener = flatteners
        self.routes = routes
        self._signature, self._built_with, self._target = signature, built_with, target
