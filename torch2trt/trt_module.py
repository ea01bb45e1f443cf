"""`TRTModule`."""

from __future__ import annotations

import copy
import os
import sys
import threading
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any, Mapping, MutableMapping, Sequence

import torch

from . import _trt
from ._ir import records, routes, structure
from ._ir.routes import Route
from ._ir.signature import Signature
from ._runtime import Engine, Executor, Names, checkpoint, executor_for
from ._runtime.description import describe
from ._runtime.export import export
from ._runtime.lost_digits import Run, with_digits_checked
from ._runtime.profiling import Profile, measure
from ._runtime.state import State, check_fit
from .flattener import Flattener

__all__ = ["TRTModule"]

_LENT: MutableMapping[Any, object] = weakref.WeakKeyDictionary()  # what each network that a user has taken points into
_LOADING = threading.Lock()
_NOT_COPIED = ("_engine", "_executor", "_run", "_carried", "_given_context", "_compiled_call_impl")

# The pickles of version 1.0.0 name these modules, and have these attributes beside the checkpoint that holds them too.
sys.modules.update({"torch2trt._routes": routes, "torch2trt._structure": structure, "torch2trt._records": records})
_ONCE_PICKLED = ("routes", "_signature", "_built_with", "_target", "_engine_size", "_device", "_network", "_borrowed")


class TRTModule(torch.nn.Module):
    """An `nn.Module` that runs a TensorRT engine, or raises. It never falls back to PyTorch.

    It stays on the GPU that it was converted or first loaded on: `.to()`, `.half()` and `.eval()` change nothing.
    `state_dict()`, pickling and `copy.deepcopy` work, also inside another module. Threads that share a module take
    turns. To run side by side, give each a deep copy.

    If the model keeps tensors from call to call, so does this module. A copy or a checkpoint has that state too.

    Args:
        engine: An `ICudaEngine` on the current GPU, a serialised engine or the path of one. Leave it out to call
            `load_state_dict` later.
        input_names: The engine's inputs, in the order of a call's tensors. By default the engine's own order.
        output_names: The outputs to return, in order. By default all.
        input_flattener: How those tensors are nested in the arguments. By default each is one argument.
        output_flattener: How the result is nested. By default it is one tensor, or a tuple.

    Attributes:
        cuda_graphs: By default, None, repeated calls replay a CUDA graph where that is known to be safe. False prevents
            it. True allows it for any engine and beside busy threads, whose `cudaDeviceSynchronize` fails during
            a capture.
        check_int64: On TensorRT 8, an int64 value beyond int32 raises. False saves that check's wait for the GPU, and
            such a value then gives a wrong result. It is not saved in a checkpoint.
        input_names: The names of the engine's inputs.
        output_names: The names of its outputs.
        input_flattener: The nesting of the arguments.
        output_flattener: The nesting of the result.

    Example:
        x = torch.rand(1, 3, 32, 32).cuda()
        torch2trt.torch2trt(nn.Conv2d(3, 8, 3).cuda().eval(), [x]).save("model_trt.pth")
        print(torch2trt.TRTModule.load("model_trt.pth"))
    """

    cuda_graphs: bool | None = None
    check_int64: bool = True
    _engine: Engine
    _executor: Executor | None = None
    _run: Run | None = None  # the executor, with any checks around it
    _carried: State | None = None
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
        self._engine = Engine()
        self._adopt(_bare(engine))

    @property
    def engine(self) -> Any:
        """The `ICudaEngine`. With no GPU, an object that has only its `serialize()`."""
        return self._engine.handle

    @engine.setter
    def engine(self, engine: Any) -> None:
        self._adopt(_bare(engine))

    @property
    def routes(self) -> tuple[Route, ...]:
        """A `Route` for each resize, topk and sort: how it was built, and why."""
        return self._engine.routes

    @property
    def network(self) -> Any:
        """The `INetworkDefinition`, or None after `keep_network=False` or loading. It may outlive this module."""
        engine = self._engine
        if engine.network is not None and engine.borrowed is not None:
            _LENT.setdefault(engine.network, engine.borrowed)
        return engine.network

    @network.setter
    def network(self, network: Any) -> None:
        self._engine.network, self._engine.borrowed = network, None

    @property
    def context(self) -> Any:
        """The `IExecutionContext`. Reading or setting it turns CUDA graphs off, unless `cuda_graphs` is True."""
        return None if self.engine is None else self._prepared().share_context()

    @context.setter
    def context(self, context: Any) -> None:
        with _LOADING:
            self._executor, self._run, self._given_context = None, None, context

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        """Enqueues the engine on the current CUDA stream. It takes what the model takes, and returns new tensors.

        Raises:
            TypeError: For a wrong count of arguments or a wrong dtype.
            ValueError: For a wrong nesting, device or shape, or NaN or an infinity that the engine is not built for.
            OverflowError: For a value that is too large for the engine.
            IndexError: For an index that is out of range.
            RuntimeError: If there is no GPU, or TensorRT fails.
        """
        executor = self._executor or self._prepared()
        arguments, run = executor.signature.bind(inputs, named), self._run or executor
        if self._carried is None:
            return run(arguments, self.cuda_graphs, self.check_int64)
        return self._carried.step(executor.signature, run, arguments, self.cuda_graphs, self.check_int64)

    def get_state(self) -> dict[str, torch.Tensor]:
        """Copies of the tensors that it keeps from call to call, by the model's names for them, if it has any."""
        return self._carried.read() if self._carried else {}

    def set_state(self, state: Mapping[str, torch.Tensor]) -> None:
        """Copies in some or all of the tensors that `get_state()` names, from any device.

        Raises:
            ValueError: For an unknown name, or another dtype or shape. Nothing is changed then.
        """
        check_fit(state, self._engine.initial_state)
        if self._carried:
            self._carried.write(state)

    def reset_state(self) -> None:
        """Goes back to the state that the model had when it was converted."""
        self.set_state(self._engine.initial_state)

    def check_inputs(self, /, *inputs: Any, **named: Any) -> None:
        """Raises what a call would for NaN, infinities or values too large. Use it before replaying your own graph."""
        if signature := self._engine.signature:
            signature.check_values(signature.flatten([*signature.bind(inputs, named), *self.get_state().values()]))

    def profile(self, /, *inputs: Any, **named: Any) -> Profile:
        """Times each TensorRT layer on the GPU, and names its submodules. The inputs are a call's, and are not changed.

        It runs the engine 35 times in a context of its own, so calls of this module are not affected.

        Returns:
            A `Profile`, with each layer's median over the last 25 runs.
        """
        if self.engine is not None and not _trt.has_gpu():
            raise RuntimeError("A GPU is needed to time an engine's layers, and PyTorch finds none.")
        with _LOADING:
            engine = self._engine.load()
            signature = engine.signature and replace(engine.signature, written_inputs=[])
            executor = executor_for(replace(engine, signature=signature), self._names())
        return measure(
            executor, [*executor.signature.bind(inputs, named), *self.get_state().values()], self.check_int64
        )

    def enable_profiling(self) -> None:
        """Has TensorRT print each layer's time after each call, unless `context.profiler` is set. Ends CUDA graphs."""
        context = self._prepared().share_context()
        self.cuda_graphs = False
        if context.profiler is None:
            context.profiler = _trt.library().Profiler()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes what `torch.save(self.state_dict(), path)` would, in one step. A file that it replaces keeps its mode.

        Raises:
            ValueError: If the name promises another format, as `.engine` and `.onnx` do.
            PermissionError: If the file is read-only.
        """
        if self.engine is None:
            raise RuntimeError("This TRTModule has no engine to save.")
        checkpoint.write_file(self.state_dict(), path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> TRTModule:
        """Reads a checkpoint, ours or NVIDIA's, onto the current GPU. It holds machine code, so trust its source.

        Raises:
            RuntimeError: If the file is truncated or corrupted, is for another TensorRT or GPU, or needs a plugin that
                is missing. The message says which, and what to do.
        """
        module, saved = cls(), checkpoint.read_file(path)
        if not (isinstance(saved, Mapping) and saved.keys() & {"engine", "format_version"}):
            raise RuntimeError(f"{path} holds no engine. If it has a model's weights, convert the model and save that.")
        module.load_state_dict(saved)
        return module

    def export(
        self,
        folder: str | os.PathLike[str],
        *,
        triton: str | None = None,
        triton_checks: bool = True,
        deepstream: Mapping[str, Any] | None = None,
    ) -> Path:
        """Writes the plain engine, the plugin library if it is used, and a manifest, for programs without Python.

        Args:
            folder: It is made if need be. An earlier export in it is replaced, and other files are left alone.
            triton: A name for the model. `folder` is then a Triton model repository, to which each export adds a
                version. Requests are batched if the model's rows are proven independent.
            triton_checks: If this module makes checks around its engine, adds a Python model, `NAME_checked`, that
                makes them in Triton. False leaves them to the client.
            deepstream: How the model takes pixels, which is `(pixel * scale - mean) / std`, as a dict with `scale` and
                optionally `mean`, `std` and `bgr`. It adds `nvinfer.txt`, which no DeepStream has run.

        Returns:
            The folder that has the manifest.

        Raises:
            FileExistsError: If it would replace a file that no export wrote, or an edit of `config.pbtxt` does not
                fit this engine. Nothing is written then.
            ValueError: If Triton or DeepStream cannot run the engine.
        """
        return export(self._engine, folder, triton, triton_checks, deepstream)

    def extra_repr(self) -> str:
        return describe(self._engine, self._names())

    def __getstate__(self) -> dict[str, Any]:
        """The engine goes as a checkpoint, which names no class. The network cannot be pickled, and is left out."""
        return {**self._copied(), "_saved": None if self.engine is None else self._entries()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        kept = {name: value for name, value in state.items() if name not in ("_saved", *_ONCE_PICKLED)}
        super().__setstate__({**kept, "_engine": Engine()})  # type: ignore[no-untyped-call]
        if saved := state.get("_saved"):
            self._adopt(*checkpoint.read(saved, "This pickled module"), saved.get("state"))

    def __deepcopy__(self, memo: dict[int, Any]) -> TRTModule:
        """The copy has a context of its own. TensorRT's engine and network never change, so they are shared."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        engine = replace(self._engine, signature=copy.deepcopy(self._engine.signature, memo))
        vars(twin).update(
            copy.deepcopy(self._copied(), memo), _engine=engine, _carried=_carried(engine, self.get_state())
        )
        return twin

    def _copied(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _NOT_COPIED}

    def _names(self) -> Names:
        names = (None if x is None else list(x) for x in (self.input_names, self.output_names))
        flatteners = (None if x is None else x.dict() for x in (self.input_flattener, self.output_flattener))
        return Names._make([*names, *flatteners])

    def _entries(self) -> dict[str, Any]:
        state = self._carried.read(torch.device("cpu")) if self._carried else {}
        return checkpoint.entries_of(self._engine, self._names(), state)

    def _adopt(self, engine: Engine, names: Names | None = None, state: Mapping[str, Any] | None = None) -> None:
        """Changes nothing if it fails, and a call in another thread sees the old engine or the new one."""
        if engine.handle is not None and _trt.has_gpu():
            engine.load(self._engine.device)
        running = {"_executor": None, "_run": None, "_given_context": None, "_carried": _carried(engine, state)}
        with _LOADING:
            vars(self).update(_attributes(names) if names else {}, _engine=engine, **running)

    def _prepared(self) -> Executor:
        with _LOADING:
            executor = self._executor or executor_for(self._engine, self._names(), self._given_context)
            if self._carried and self._engine.device not in (None, self._carried.device):  # it was not loaded until now
                self._carried = _carried(self._engine, self._carried.read())
            self._run, self._executor = with_digits_checked(executor.signature, executor), executor
            return executor

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self.engine is not None:
            destination.update({prefix + key: value for key, value in self._entries().items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        _metadata, _is_strict, missing_keys, unexpected_keys, _errors = rest
        saved = {key[len(prefix) :]: value for key, value in state_dict.items() if key.startswith(prefix)}
        subject = f"The checkpoint of {prefix[:-1]}" if prefix else "This checkpoint"
        checkpoint.check_version(saved, subject)
        unexpected_keys.extend(prefix + key for key in saved if key not in checkpoint.KEYS)
        if missing := [prefix + key for key in checkpoint.REQUIRED_KEYS if key not in saved]:
            missing_keys.extend(missing)
            return
        self._adopt(*checkpoint.read(saved, subject), saved.get("state"))


def module_of(engine: Engine, names: Names | None = None) -> TRTModule:
    """Wraps `engine` as it is, loaded or not. The names default to those of its signature."""
    module = TRTModule()
    vars(module).update(_attributes(names or Names.of(engine.signature)), _engine=engine, _carried=_carried(engine))
    return module


def engine_of(module: TRTModule) -> Engine:
    return module._engine


def replace_engine(module: TRTModule, engine: Engine) -> None:
    """With one that has the same tensors. The state starts from this one's."""
    module._adopt(engine)


def running_signature(module: TRTModule) -> Signature:
    """Sets the module up as its first call does. An engine that was built elsewhere has no signature until then."""
    return module._prepared().signature


def run_beside_the_state(module: TRTModule, *arguments: Any) -> Any:
    """The last arguments stand in for the module's state, and get its new values."""
    return module._prepared()(arguments, module.cuda_graphs, module.check_int64)


def _carried(engine: Engine, state: Mapping[str, torch.Tensor] | None = None) -> State | None:
    return State(state or engine.initial_state, engine.device) if engine.initial_state else None


def _bare(engine: Any) -> Engine:
    return Engine(Path(engine).read_bytes() if isinstance(engine, (str, os.PathLike)) else engine)


def _attributes(names: Names) -> dict[str, Any]:
    return {key: Flattener.from_dict(x) if isinstance(x, dict) else x for key, x in names._asdict().items()}
