"""Records ATen calls on fake tensors into a graph."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Callable, Iterator, Sequence

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    UnsupportedOperatorException,
)
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ..._base.errors import Location, Problem
from ..._base.trees import leaves, map_leaves
from ..._ir.custom_calls import CustomCall
from ..._ir.graph import Graph, Node, Value, call_op
from ..._ir.ops import CUSTOM
from ..._ir.quantization import INTEGER_ADVICE, is_of_a_quantized_model
from ..._ir.safeguards import is_users
from ..._ir.schemas import SYMBOLIC, VALUE_READS, acceptable, written_tensors
from ..._ir.sizes import Size, evaluate
from .. import tf32
from ..distinct import SPELLINGS
from ..patching import patched
from .counts import FIXED_SHAPE_ADVICE, Masks, counted_result, has_counted_result
from .lacking_shapes import FAKE_RESULTS
from .slices import clamped_slice
from .symbols import Symbols

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_STOPPED = "\nCapture stopped here, so later lines were not checked."
_BRANCH = "Python reads a tensor's value here, and needs it as a plain number."
_BRANCH_ADVICE = (
    "A number from a tensor may go into arithmetic, comparisons and indices, but not into a size or a library.\n"
    "Keep it a tensor, or move this out of the converted module." + _STOPPED
)
_FIXED_SHAPE_ADVICE = FIXED_SHAPE_ADVICE + _STOPPED
WRITE_ADVICE = "Write to a clone, or use the op that returns a new tensor, and return what must be kept."
OPAQUE_ADVICE = "Register a converter for the function that contains this call with @tensorrt_converter." + _STOPPED


class CaptureStopped(BaseException):
    """The trace cannot go on. It is no `Exception`, so that a model's own `except` cannot take another path."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.what)
        self.problem = problem


class Recorder(TorchDispatchMode):
    def __init__(self, symbols: Symbols, locate: Callable[[], Location], calls: Sequence[CustomCall] = ()) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = Graph(inputs=[])
        self.problems: list[Problem] = []
        self.locate = locate
        self._symbols = symbols
        self._calls = calls
        self._values: dict[int, tuple[torch.Tensor, Value]] = {}  # holds each tensor, so that its id stays its own
        self._stand_ins: dict[int, torch.Tensor] = {}
        self._owners: dict[int, str] = {}  # storage that outlives a call, and what to call it
        self._storages: dict[Value, int] = {}
        self._written: dict[int, Location] = {}  # by storage, where it was first written
        self._masks = Masks(self, symbols)

    @property
    def written_inputs(self) -> list[int]:
        return [number for number, value in enumerate(self.graph.inputs) if self._storages[value] in self._written]

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with self._symbols.faking(), self:
            yield

    def stand_in(self, value: Value, owner: str | None = None) -> torch.Tensor:
        """A fake tensor for a value that no recorded node makes."""
        with _disable_current_modes():
            fake = self._symbols.empty(value.shape, value.dtype, value.device)
        self._track(fake, value)
        if owner:
            self._owners[self._storages[value]] = owner
        return fake

    def value_of(self, tensor: torch.Tensor) -> Value:
        fake = self._fake(tensor)
        if id(fake) not in self._values:
            self.stop("This tensor was made where capture cannot see, such as in another thread.")
        return self._values[id(fake)][1]

    def has_read(self, constant: object) -> bool:
        return id(constant) in self._stand_ins

    def storage_of(self, tensor: torch.Tensor) -> int:
        """The same for its views."""
        return self._storages[self.value_of(tensor)]

    def first_write_to(self, tensor: torch.Tensor) -> Location | None:
        return self._written.get(self.storage_of(tensor))

    def is_held_elsewhere(self, tensor: torch.Tensor) -> bool:
        """Whether it is an input or a constant, or a view of one."""
        return self.storage_of(tensor) in self._owners

    def stop(self, what: str, advice: str = "") -> None:
        raise CaptureStopped(Problem(what, self.locate(), advice))

    def real_value(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The tensor's contents, unless they depend on the inputs."""
        needed = self.graph.pruned([self.value_of(tensor)])
        made = {value for node in needed.nodes for value in node.outputs}
        values = {*made, *needed.used_values()}
        if (
            any(value.constant is None for value in values - made)
            or any(self._storages[value] in self._written for value in values)
            or any(node.sizes or node.is_random or node.op is CUSTOM for node in needed.nodes)
        ):
            return None
        with _disable_current_modes():
            result: torch.Tensor = needed.run({value: value.constant for value in needed.constants()}, call_op)[0]
            return result.detach()

    def read_values(
        self, function: Any, args: Any, kwargs: Any, what: str = _BRANCH, advice: str = _BRANCH_ADVICE
    ) -> Any:
        """Runs a function that hands tensors' contents to Python, which is sound only for constants."""

        def contents(tensor: torch.Tensor) -> torch.Tensor | None:
            real = self.real_value(tensor)
            if real is None:
                self.stop(what, advice)
            return real

        args, kwargs = map_leaves(torch.Tensor, contents, (args, kwargs))
        with _disable_current_modes():
            return function(*args, **kwargs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.prim.device.default:
            return op(*args)
        with self._symbols.inside_torch():
            return self._dispatch(op, args, kwargs)

    def _dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op in VALUE_READS:
            return self.read_values(op, args, kwargs)
        if op is aten.is_same_size.default:
            with self._symbols.as_the_models():
                return args[0].ndim == args[1].ndim and args[0].shape == args[1].shape
        if op.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE):
            with self:  # only under inference mode does a composite op arrive whole
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        if op in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
            op = aten.clone.default  # `torch.tensor(...)` is new on each call, so the model may write to it
        op, args = self._masks.restated(op, acceptable(op, args))
        if has_counted_result(op) and self._are_known((args, kwargs)):
            known = self.read_values(op, args, kwargs)
            return map_leaves(torch.Tensor, lambda tensor: self._dispatch(aten.clone.default, (tensor,), {}), known)
        if op is aten._linalg_check_errors.default:
            return self._note_check(args[0]) if self._symbols.follows_slices else None  # 1.0.0 only folded these
        if op in SPELLINGS:
            with self:
                if (spelled := SPELLINGS[op](*args, **kwargs)) is not None:
                    return spelled
        args, kwargs = map_leaves(torch.Tensor, self._fake, (args, kwargs))
        recorded = map_leaves((torch.Tensor, *SYMBOLIC), self._recorded, (args, kwargs))
        node = Node(op, recorded[0], recorded[1], [], self.locate(), may_be_tf32=tf32.eager_allows(op))
        self._note_writes(op, written_tensors(op, args, kwargs))
        result = self._fake_result(node, args, kwargs)
        for tensor in leaves(torch.Tensor, result):
            node.outputs.append(Value(tuple(map(self._symbols.size, tensor.shape)), tensor.dtype, tensor.device))
            self._track(tensor, node.outputs[-1])
        if node.outputs or op._schema.is_mutable:
            self.graph.nodes.append(node)
        return result

    def _note_check(self, info: torch.Tensor) -> None:
        """`inv` and `solve` raise for a singular matrix in an op with no result. The op before can do so itself."""
        value = self.value_of(info)
        for node in reversed(self.graph.nodes):
            is_ours = value in node.outputs and not is_users(node)
            if is_ours and "check_errors" in (x.name for x in node.op._schema.arguments):
                node.kwargs["check_errors"] = True

    def _are_known(self, arguments: Any) -> bool:
        tensors = leaves(torch.Tensor, arguments)
        return not leaves(torch.SymInt, arguments) and all(self.real_value(x) is not None for x in tensors)

    def _fake_result(self, node: Node, args: Any, kwargs: Any) -> Any:
        if node.op is CUSTOM:
            return [self._symbols.empty(like.shape, like.dtype, like.device) for like in self._calls[args[2]].results]
        if (counted := counted_result(self._symbols, node, args)) is not None:
            return counted
        if node.op.name() in FAKE_RESULTS:
            return FAKE_RESULTS[node.op.name()](*args)
        if node.op is aten.slice.Tensor and (clamped := clamped_slice(self._symbols, args)) is not None:
            return clamped
        try:
            # Some of torch's shape functions handle symbolic sizes only under the Python dispatcher.
            with patched([(self._symbols, "asker", node)]), enable_python_dispatcher():
                is_padded_by_sizes = node.op is aten.constant_pad_nd.default and node.sizes
                result = _padded(*args[:2]) if is_padded_by_sizes else node.op(*args, **kwargs)
            if node.op in (aten.view.default, aten._unsafe_view.default):
                return self._with_asked_shape(result, args[1])
            if node.op is aten.div.Tensor and not (result.is_floating_point() or result.is_complex()):
                return result.to(torch.get_default_dtype())  # torch 2.1 forgets this where shapes are dynamic
            return result
        except Exception as error:
            if isinstance(error, (DynamicOutputShapeException, DataDependentOutputException)):
                self.stop(f"{node} has a result whose shape depends on a tensor's values.", _FIXED_SHAPE_ADVICE)
            if isinstance(error, UnsupportedOperatorException) or node.op.namespace != "aten":
                advice = INTEGER_ADVICE + _STOPPED if is_of_a_quantized_model(node.op) else OPAQUE_ADVICE
                self.stop(f"{node} has no converter, and capture cannot see past it.", advice)
            raise

    def _with_asked_shape(self, view: torch.Tensor, asked: Sequence[Any]) -> torch.Tensor:
        """torch keeps a tensor's own lengths where they equal the new ones, as they may at the traced lengths alone."""
        symbols, shape = self._symbols, list(asked)
        sizes = list(map(symbols.size, asked))
        pairs = [(a, b) for a, b in zip(sizes, map(symbols.size, view.shape)) if a not in (-1, b)]
        tests = [Size("==", pair) for pair in pairs]
        named = symbols.named_lengths
        if all(evaluate(test, lengths) for test in tests for lengths in named if test.axes <= lengths.keys()):
            return view
        with symbols.questions_set_aside():
            if -1 in sizes:
                place = sizes.index(-1)
                shape[place] = view.numel() // math.prod(shape[:place] + shape[place + 1 :])
            return view.as_strided(shape, view.stride())

    def _fake(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        if id(tensor) not in self._stand_ins:
            constant = Value.of(tensor, isinstance(tensor, torch.nn.Parameter))
            self._stand_ins[id(tensor)] = self.stand_in(constant, "a buffer or parameter")
        return self._stand_ins[id(tensor)]

    def _recorded(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return self.value_of(leaf)
        size = self._symbols.size(leaf)
        self._symbols.note_divisors(size)
        return size

    def _track(self, fake: torch.Tensor, value: Value) -> None:
        self._values[id(fake)] = fake, value
        self._storages[value] = fake.untyped_storage()._cdata

    def _note_writes(self, op: Any, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            storage = self._storages[self.value_of(tensor)]
            self._written.setdefault(storage, self.locate())
            self._masks.forget(tensor)
            is_input = any(self._storages[value] == storage for value in self.graph.inputs)
            # An input's new values are copied back after each call, but its shape cannot follow.
            if storage in self._owners and (not is_input or torch.Tag.inplace_view in op.tags):
                what = f"This writes to {self._owners[storage]} in place, and an engine would drop that write."
                self.problems.append(Problem(what, self.locate(), WRITE_ADVICE))


def _padded(x: torch.Tensor, pads: Sequence[Any]) -> torch.Tensor:
    """Up to torch 2.3, pads that are 0 at the traced lengths, such as -width % 8, are left out of the shape."""
    shape = list(x.shape)
    for place, pad in enumerate(pads):
        shape[-1 - place // 2] += pad
    return x.new_empty(shape)
