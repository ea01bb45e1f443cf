"""`TRTModule`."""

from __future__ import annotations

import contextlib
import copy
import os
import threading
import weakref
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, MutableMapping, Sequence

import torch

from . import _trt
from ._ir.routes import Route
from ._ir.signature import Signature
from ._runtime import checkpoint
from ._runtime.executor import Executor
from ._runtime.foreign import signature_of
from ._runtime.on_host import HostExecutor, host_names
from ._runtime.plan import Plan
from .flattener import Flattener

if TYPE_CHECKING:
    from ._driver.building import Built
    from ._runtime.profiling import Profile

# What belongs to an engine, with its value for a bare one.
_DESCRIPTION: dict[str, Any] = {"_signature": None, "_built_with": "", "_target": None, "routes": ()}
_NETWORK = {"_network": None, "_borrowed": None}
_RUNNING = {"_executor": None, "_given_context": None}
_LENT: MutableMapping[Any, object] = weakref.WeakKeyDictionary()  # what each network that a user has taken points into
_LOADING = threading.Lock()


class TRTModule(torch.nn.Module):
    """Runs a TensorRT engine on the current CUDA stream, or raises. It never falls back to PyTorch.

    `engine` is an `ICudaEngine`, a serialised engine, the path of one, or None until `load_state_dict` is called.

    Repeated calls replay a CUDA graph where that is known to be safe. Set `cuda_graphs` to False to prevent it, or to
    True to allow it beside other threads and for any engine.

    On TensorRT 8, an int64 value beyond int32 raises. Set `check_int64` to False to save that check's wait for the GPU;
    such a value then gives a wrong result.
    """

    cuda_graphs: bool | None = None
    check_int64: bool = True
    routes: tuple[Route, ...]
    _engine: Any
    _engine_size: int | None = None
    _device: torch.device | None = None
    _signature: Signature | None
    _built_with: str
    _target: str | None
    _network: Any = None
    _borrowed: object
    _executor: Executor | None
    _given_context: Any = None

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
        self._adopt(engine)

    @property
    def engine(self) -> Any:
        """The `ICudaEngine`. With no GPU, an object that has only its `serialize()`."""
        return self._engine

    @engine.setter
    def engine(self, engine: Any) -> None:
        self._adopt(engine)

    @property
    def network(self) -> Any:
        """The `INetworkDefinition`, if it was kept. It may outlive this module."""
        if self._network is not None and self._borrowed is not None:
            _LENT.setdefault(self._network, self._borrowed)
        return self._network

    @network.setter
    def network(self, network: Any) -> None:
        self._network, self._borrowed = network, None

    @property
    def context(self) -> Any:
        """The `IExecutionContext`."""
        return None if self._engine is None else self._prepared().share_context()

    @context.setter
    def context(self, context: Any) -> None:
        with _LOADING:
            self._executor, self._given_context = None, context

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        executor = self._executor or self._prepared()
        return executor(executor.signature.bind(inputs, named), self.cuda_graphs, self.check_int64)

    def check_inputs(self, /, *inputs: Any, **named: Any) -> None:
        """Raises what a call would for NaN, infinities or values too large. Use it before replaying your own graph."""
        if self._signature is not None:
            self._signature.check_values(self._signature.flatten(self._signature.bind(inputs, named)))

    def profile(self, /, *inputs: Any, **named: Any) -> Profile:
        """Times each TensorRT layer on the GPU, and names its submodules. The inputs are a call's, and are not changed.

        It runs in a context of its own, so calls of this module are not affected.
        """
        from ._runtime.profiling import measure

        if self._engine is not None and not _trt.has_gpu():
            raise RuntimeError("A GPU is needed to time an engine's layers, and PyTorch finds none.")
        with _LOADING:
            executor = self._new_executor(writes_inputs=False)
        return measure(executor, executor.signature.bind(inputs, named), self.check_int64)

    def enable_profiling(self) -> None:
        """Has TensorRT print each layer's time after each call, unless `context.profiler` is set already."""
        context = self._prepared().share_context()
        self.cuda_graphs = False
        if context.profiler is None:
            context.profiler = _trt.library().Profiler()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes what `torch.save(self.state_dict(), path)` would, but never leaves a part of the file."""
        if self._engine is None:
            raise RuntimeError("This TRTModule has no engine to save.")
        checkpoint.write_file(self.state_dict(), path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> TRTModule:
        """Reads a file that holds a `state_dict()` onto the current GPU, or says what is wrong with the file."""
        module = cls()
        module.load_state_dict(checkpoint.read_file(path))
        return module

    def export(self, folder: str | os.PathLike[str], *, triton: str | None = None) -> Path:
        """Writes the plain engine, the plugin library if it is used, and a manifest.

        `triton` names the model and lays the folder out as a Triton model repository.
        """
        from ._runtime.export import export

        return export(self, folder, triton)

    def extra_repr(self) -> str:
        from ._runtime.description import describe

        return describe(self)

    def __getstate__(self) -> dict[str, Any]:
        """The engine goes as a checkpoint. The network cannot be pickled, and is left out."""
        state = {**vars(self), **_NETWORK, **_RUNNING, "_engine": None, "_device": None, "_signature": None}
        state.pop("_compiled_call_impl", None)
        return {**state, "_saved": None if self._engine is None else checkpoint.entries_of(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if saved := vars(self).pop("_saved", None):
            checkpoint.check_version(saved, "This pickled module")
            plan, attributes = checkpoint.read(saved, "This pickled module")
            self._adopt(plan, **attributes)

    def __deepcopy__(self, memo: dict[int, Any]) -> TRTModule:
        """The copy has a context of its own. The engine and the network never change, so they are shared."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        shared = {name: getattr(self, name) for name in ("_engine", *_NETWORK)}
        own = {name: value for name, value in vars(self).items() if name not in (*shared, *_RUNNING)}
        own.pop("_compiled_call_impl", None)
        vars(twin).update(copy.deepcopy(own, memo), **shared, **_RUNNING)
        return twin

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
        built_with = f"{_trt.version()} on {built.target or torch.cuda.get_device_name(built.device)}"
        plan = Plan(built.plan, built_with, built.target, signature.dla_core)
        if built.target:
            # It may be for another GPU than this machine's, so it is loaded only if called.
            module._engine, module._engine_size = plan, plan.size
        else:
            with torch.cuda.device(built.device):
                module.engine = plan
        module._signature, module._built_with, module._target = signature, built_with, built.target
        module.routes = tuple(built.routes)
        if keep_network:
            module._network, module._borrowed = built.network, built.borrowed
        return module

    def _adopt(self, engine: Any, **attributes: Any) -> None:
        """Changes nothing if it fails, and a call in another thread sees the old engine or the new one."""
        if isinstance(engine, (str, os.PathLike)):
            engine = Path(engine).read_bytes()
        if engine is not None and not hasattr(engine, "serialize"):
            engine = Plan(engine)
        device, attributes["_engine_size"] = None, engine.size if isinstance(engine, Plan) else None
        if engine is not None and _trt.has_gpu():
            # An ICudaEngine does not say which GPU it is on, so that is taken to be the current one.
            device = torch.device("cuda", torch.cuda.current_device())
            if isinstance(engine, Plan):
                with torch.cuda.device(device := self._device or device):
                    engine = engine.load()
        with _LOADING:
            vars(self).update({**_DESCRIPTION, **_NETWORK, **_RUNNING, **attributes}, _engine=engine, _device=device)

    def _engine_bytes(self) -> int | None:
        """An `ICudaEngine` does not know its size, so one that came as such is serialised, once."""
        if self._engine_size is None:
            with contextlib.suppress(TypeError, MemoryError):  # TensorRT gives None if it fails
                self._engine_size = memoryview(self._engine.serialize()).nbytes
        return self._engine_size

    def _prepared(self) -> Executor:
        with _LOADING:
            self._executor = self._executor or self._new_executor(self._given_context)
            return self._executor

    def _new_executor(self, context: Any = None, writes_inputs: bool = True) -> Executor:
        """The caller holds `_LOADING`."""
        if self._engine is None:
            raise RuntimeError("This TRTModule has no engine. Call load_state_dict() first, or pass one in.")
        if isinstance(self._engine, Plan):
            self._engine = self._engine.load()
        self._device = self._device or torch.device("cuda", torch.cuda.current_device())
        signature = self._signature or signature_of(
            self._engine, self.input_names, self.output_names, self.input_flattener, self.output_flattener
        )
        signature = signature if writes_inputs else replace(signature, written_inputs=[])
        kind = HostExecutor if self._signature is None and host_names(self._engine) else Executor
        return kind(self._engine, signature, self._device, context)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._engine is not None:
            destination.update({prefix + key: value for key, value in checkpoint.entries_of(self).items()})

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
        subject = f"The checkpoint of {prefix[:-1]}" if prefix else "This checkpoint"
        checkpoint.check_version(saved, subject)
        unexpected_keys.extend(prefix + key for key in saved if key not in checkpoint.KEYS)
        if missing := [prefix + key for key in checkpoint.REQUIRED_KEYS if key not in saved]:
            missing_keys.extend(missing)
            return
        plan, attributes = checkpoint.read(saved, subject)
        self._adopt(plan, **attributes)
