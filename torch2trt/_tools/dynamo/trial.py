"""Runs operations ahead of a call, for as long as they leave no mark. Only such a run of them may become an engine.

So an engine writes to nothing, and PyTorch can take over from it in any call.
"""

from __future__ import annotations

from typing import Any, Collection, Iterable, Mapping, NamedTuple, Sequence

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..._base.errors import dtype_name
from ..._base.trees import leaves
from ..._capture.isolation.tensors import address
from ..._capture.patching import ONE_THREAD
from ..._ir.dtypes import DTYPES
from ..._ir.ports import MOST_AXES
from ..._ir.schemas import acceptable, by_name, written_tensors
from .graph import Op, Values

NEEDS_GRADIENTS = "It needs gradients, and an engine has none. For inference, call the model under torch.no_grad()."
OFF_THE_GPU = "It has a tensor that is not on a GPU."


class Seen(NamedTuple):
    """What one operation gave."""

    op: Op
    is_new: bool  # its tensors have memory of their own. Otherwise they are views, or it gives only sizes
    same_as: str | None  # the operand that it wrote to and returned
    orders: list[list[int]]  # each tensor's axes, from the outermost in memory


class _Stop(BaseException):
    """It is no `Exception`, which the operation might catch."""


class _Watch(TorchDispatchMode):
    """Stops an op before it does what cannot be taken back."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.made: set[int] = set()
        self.operands: Sequence[torch.Tensor] = ()  # of the operation that is running
        self.has_written = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"):
            with self:  # in inference mode these arrive whole, and dropout would seem random in eval mode too
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if _is_random(op, by_name(op, args, kwargs)):
            raise _Stop("It draws random numbers.")
        if "c10d" in op.namespace:
            raise _Stop("It communicates with other processes.")
        if op is torch.ops.aten._local_scalar_dense.default:
            raise _Stop("It reads a tensor's value into Python.")
        if torch.Tag.inplace_view in op.tags and any(x is args[0] for x in self.operands):
            raise _Stop("It changes a tensor's shape in place.")
        written = written_tensors(op, args, kwargs)
        if any(address(x) not in self.made for x in written):
            raise _Stop("It writes in place to an input, a buffer or an earlier part's result.")
        self.has_written |= bool(written)
        result = op(*acceptable(op, args), **kwargs)
        is_fresh = op is torch.ops.aten.lift_fresh.default  # torch.tensor() has filled it where no mode sees
        self.made |= _addresses(result) - _addresses(self.operands if is_fresh else (args, kwargs))
        return result


def _is_random(op: Any, given: Mapping[str, Any]) -> bool:
    if any(kind in op.name() for kind in ("attention", "rnn", "lstm")):  # which are tagged for their dropout
        return bool(given.get("dropout_p") or (given.get("dropout") and given.get("train")))
    return torch.Tag.nondeterministic_seeded in op.tags and given.get("train", given.get("training")) is not False


def _addresses(tree: Any) -> set[int]:
    return set(map(address, leaves(torch.Tensor, tree)))


def tried(
    steps: Iterable[tuple[Op, Sequence[str]]], values: Values, weights: Collection[str], on_any_device: bool
) -> tuple[list[Seen], str]:
    """The first few of the ops, and why the next cannot join them. Each comes with the values that it uses up."""
    own, watch = dict(values), _Watch()
    seen: list[Seen] = []
    for op, spent in steps:
        operands = {name: own[name] for name in op.reads}
        entering = [x for name, x in operands.items() if name in values and name not in weights]
        watch.operands, watch.has_written = leaves(torch.Tensor, operands), False
        if reason := op.obstacle or _unfit(watch.operands, on_any_device) or _cannot_enter(entering):
            return seen, reason
        try:
            with ONE_THREAD, watch:
                op.run(own)
        except _Stop as stop:
            return seen, str(stop)
        except Exception as error:  # PyTorch raises it again, in its turn
            return seen, f"It raised {type(error).__name__}: {error}"
        results = leaves(torch.Tensor, own[op.name])
        if reason := _unfit(results, on_any_device):
            return seen, reason
        shared = [address(y) in _addresses(operands) for y in results]
        same_as = next((name for name, x in operands.items() if x is own[op.name]), None) if results else None
        if watch.has_written and any(shared) and not same_as:
            return seen, "It writes several results in place."
        if same_as and op.title.endswith("_") and not watch.has_written:
            return seen, "It changes a tensor's attributes."
        if any(shared) and not all(shared):
            return seen, "Some of its results are views, and others are not."
        seen.append(Seen(op, bool(results) and not any(shared), same_as, list(map(_order, results))))
        for name in spent:
            own.pop(name, None)
    return seen, ""


def _unfit(tensors: Sequence[torch.Tensor], on_any_device: bool) -> str:
    for x in tensors:
        if type(x) not in (torch.Tensor, torch.nn.Parameter) or x.layout != torch.strided or x.is_nested:
            return "It has a sparse or nested tensor, or one of a subclass."
        if not (x.is_cuda or (on_any_device and x.is_cpu and not torch.cuda.is_available())):
            return OFF_THE_GPU
    return NEEDS_GRADIENTS if needs_gradients(tensors) else ""


def needs_gradients(values: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in values)


def _cannot_enter(values: Sequence[Any]) -> str:
    for value in values:
        for x in leaves(torch.Tensor, value):
            if x.dtype not in DTYPES or x.ndim > MOST_AXES:
                return f"An engine takes no input of {dtype_name(x.dtype)}{' with so many axes' * (x.dtype in DTYPES)}."
            if x is not value:
                return "It takes one of an earlier operation's results."
    return ""


def _order(x: torch.Tensor) -> list[int]:
    axes, strides = range(x.ndim), x.stride()
    return list(axes) if x.is_contiguous() else sorted(axes, key=lambda axis: -strides[axis])
