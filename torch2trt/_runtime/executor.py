"""Runs one engine through one execution context. A call does before its launch only what cannot wait until after."""

from __future__ import annotations

import math
import threading
from functools import partial
from typing import Any, Callable, Sequence

import torch

from .._ir.dtypes import engine_shape
from .._ir.ports import axis_lengths
from .._ir.signature import Signature
from . import threads
from .context import ALIGNMENT, Context
from .graphs import Addresses, Graphs
from .input_rules import rules_for
from .outputs import Buffers, Outputs
from .reports import Reports
from .screening import Screen


class NoReplay(Exception):
    """A plain call would never take a CUDA graph here."""


class Executor:
    _outputs: Outputs

    def __init__(
        self, engine: Any, signature: Signature, device: torch.device, context: Any = None, profile: int = 0
    ) -> None:
        self.signature, self._device, self._index = signature, device, device.index
        self._context = Context(engine, signature, device, context, profile)
        self._graphs = Graphs()
        self._replays_by_default = signature.is_replayable and context is None
        ports = signature.inputs
        self._takes_only_tensors = signature.input_structure.tree[1] == [["tensor", n] for n in range(len(ports))]
        rules = [rules_for(signature, self._context.dtypes, check_int64) for check_int64 in (False, True)]
        self._narrowed = [place for place, rule in rules[True].items() if rule.is_narrowed]
        self._screened_dtypes = {**self._context.dtypes, **{rule.name: rule.dtype for rule in rules[True].values()}}
        self._needs_casts = any(port.dtype != self._screened_dtypes.get(port.name) for port in ports)
        self._screens = [Screen(own, device) for own in rules] if self._narrowed else [Screen(rules[True], device)] * 2
        self._checks_int64 = True  # in the present call
        self._screen_covers_indices = False  # at the present shapes
        self._lock = threading.Lock()
        self._accepted: list[tuple[Any, ...]] | None = None  # the last call's shapes, dtypes and devices
        self._ready: Buffers | None = None  # allocated while the GPU ran the last call
        self._stream: torch.cuda.Stream | None = None
        self._raw_stream: int | None = None
        self._reports = Reports(signature)
        self._must_replay = False
        self._meanwhile: Callable[[], None] | None = None

    @property
    def engine(self) -> Any:
        """The one that the context belongs to, which may be a copy."""
        return self._context.engine

    def serving(self, arguments: Sequence[Any]) -> Executor:
        """The executor whose context takes this call."""
        return self

    def share_context(self) -> Any:
        """Its holder may attach a profiler or change its state, which a graph would not see."""
        with self._lock:
            self._replays_by_default, self._accepted = False, None
        return self._context.handle

    def replayed(self, arguments: Sequence[Any]) -> Any:
        """A call's result by way of a CUDA graph. Raises `NoReplay` if there can be none."""
        if not self._replays_by_default:
            raise NoReplay
        self._must_replay = True
        try:
            return self(arguments, cuda_graphs=True)
        finally:
            self._must_replay = False

    def overlapped(self, arguments: Sequence[Any], meanwhile: Callable[[], None]) -> Any:
        """A call that may do `meanwhile` after its launch, before it waits for the GPU. For one thread at a time."""
        self._meanwhile = meanwhile
        try:
            return self(arguments, None)
        finally:
            self._meanwhile = None

    def __call__(self, arguments: Sequence[Any], cuda_graphs: bool | None, check_int64: bool = True) -> Any:
        if torch._C._cuda_getDevice() != self._index:
            with torch.cuda.device(self._device):
                return self(arguments, cuda_graphs, check_int64)
        given = tensors = arguments if self._takes_only_tensors else self.signature.flatten(arguments)
        try:
            described = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
        except AttributeError:
            self.signature.flatten(arguments)  # says which is not a tensor
            raise
        threads.let_a_capture_end()
        with self._lock:
            if described != self._accepted:
                if not self._accept(arguments):
                    return self.signature.empty_result(given)
                self._accepted = described
            self.signature.check_objects(given)
            if self._needs_casts:
                tensors = list(self.signature.narrow(given, self._screened_dtypes).values())
            addresses: Addresses = ()
            copies = []  # they must live until the launch
            for x in tensors:
                address = x.data_ptr()
                if address % ALIGNMENT or not x.is_contiguous():
                    copies.append(x.detach().clone(memory_format=torch.contiguous_format))
                    address = copies[-1].data_ptr()
                addresses += (address,)
            is_callers_graph, self._checks_int64 = torch._C._cuda_isCurrentStreamCapturing(), bool(check_int64)
            check_indices = is_callers_graph or not self._screen_covers_indices
            self._reports.begin(self._checks_int64, check_indices, is_callers_graph)
            buffers, is_suspect = self._screened(addresses, cuda_graphs, is_callers_graph)
            results = self._reports.end(buffers.results, self._raw_stream)
        if is_suspect:  # each of these says where
            self.signature.narrow(given, self._context.dtypes, check_int64)
            self.signature.check_values(given)
        return self.signature.assemble(results, given, check_int64, check_indices or is_suspect)

    def _screened(self, inputs: Addresses, cuda_graphs: bool | None, is_callers_graph: bool) -> tuple[Buffers, bool]:
        """Launches the engine, and says if an input breaks its rule."""
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        setting = stream, torch.is_inference_mode_enabled()
        if is_callers_graph:  # it must own the memory
            return self._enqueue(inputs, Buffers(self._outputs, setting), stream, is_callers_graph=True), False
        if stream != self._raw_stream:
            self._change_stream()
        screen = self._screens[self._checks_int64]
        screen.reset()
        buffers = self._launch(inputs, setting, cuda_graphs)
        if self._meanwhile:
            self._meanwhile()
        return buffers, not screen.passes()

    def _launch(self, inputs: Addresses, setting: tuple[int, bool], cuda_graphs: bool | None) -> Buffers:
        stream = setting[0]
        buffers, self._ready = self._ready, None
        if buffers is None or buffers.setting != setting:
            buffers = Buffers(self._outputs, setting)
        if not (self._replays_by_default if cuda_graphs is None else cuda_graphs):
            return self._enqueue(inputs, buffers, stream)
        addresses = inputs + buffers.addresses + (self._checks_int64,)
        if self._must_replay:
            self._replay_anew(addresses, inputs, buffers, stream)
        elif not self._graphs.replay(addresses, stream):
            self._enqueue(inputs, buffers, stream)
            self._graphs.capture_if_due(addresses, partial(self._record, inputs, buffers), bool(cuda_graphs))
        if self._outputs.are_made_ahead:
            self._ready = Buffers(self._outputs, setting)
        return buffers

    def _replay_anew(self, addresses: Addresses, inputs: Addresses, buffers: Buffers, stream: int) -> None:
        """TensorRT must have run before a capture. That run's results are wiped, so that they cannot stand in."""
        for result in self._enqueue(inputs, buffers, stream).results.values():
            result.zero_()
        with threads.held_back() as is_safe:
            if is_safe:
                self._graphs.capture(addresses, partial(self._record, inputs, buffers))
        if not self._graphs.replay(addresses, stream):
            raise NoReplay
        torch.cuda.current_stream().synchronize()  # the inputs are checked twice, and a call waits only for the first

    def _enqueue(self, inputs: Addresses, buffers: Buffers, stream: int, is_callers_graph: bool = False) -> Buffers:
        self._screens[self._checks_int64].launch(inputs, buffers.narrow, stream, asserts=is_callers_graph)
        if buffers.narrow:
            inputs = tuple(buffers.narrow.get(place, address) for place, address in enumerate(inputs))
        with buffers.widening():
            self._context.enqueue(inputs + buffers.addresses, stream)
        self._reports.enqueue(buffers.results, stream)
        return buffers

    def _record(self, inputs: Addresses, buffers: Buffers, stream: int) -> None:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
            self._enqueue(inputs, buffers, stream)

    def _accept(self, arguments: Sequence[Any]) -> bool:
        """Checks a call, and sets the engine up for it if it needs the engine."""
        tensors = self.signature.flatten(arguments)
        self._check_devices({port.name: tensor for port, tensor in zip(self.signature.inputs, tensors)})
        given = [tensor.shape for tensor in tensors]
        self.signature.check_shapes(given)
        if not self.signature.needs_engine(given):
            return False
        self._accepted = self._ready = None
        self._graphs.forget()
        shapes = {
            port.name: engine_shape(tensor.shape, port.dtype) for port, tensor in zip(self.signature.inputs, tensors)
        }
        forms = dict(zip(self._context.output_names, self._context.set_shapes(shapes)))
        counts = [math.prod(shapes[name]) for name in self._context.input_names]
        self._outputs = Outputs(forms, {place: counts[place] for place in self._narrowed}, self.signature, self._device)
        for screen in self._screens:
            screen.set_counts(counts)
        safe = self.signature.safe_indices
        self._screen_covers_indices = bool(safe and safe.hold_at(axis_lengths(self.signature.inputs, given)))
        return True

    def _check_devices(self, tensors: dict[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            if tensor.device != self._device:
                raise ValueError(
                    f"{name} is on {tensor.device}, but the engine is on {self._device}. "
                    f"Move it with .to('{self._device}')."
                )

    def _change_stream(self) -> None:
        stream = torch.cuda.current_stream()
        if self._stream is not None:
            stream.wait_stream(self._stream)  # the context's scratch memory serves one run at a time
        self._stream, self._raw_stream = stream, stream.cuda_stream
