"""Runs torch's ops so that they leave no mark on the caller's tensors, random generators or GPU."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from ..._base.trees import leaves
from ..._ir.schemas import acceptable, written_tensors
from ..patching import ONE_THREAD
from .indices import check_indices
from .opaque import is_extension_op

_COMPOSITE = torch._C.DispatchKey.CompositeExplicitAutograd


class Contained(TorchDispatchMode):
    """Copies each tensor of the caller's just before an op writes to it, and draws from generators of its own."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.originals: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}
        self.on_op: Callable[[], None] = lambda: None
        self._made_here: set[int] = set()
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.on_op()
        if op.name().startswith("aten::_assert_async"):  # in a CUDA kernel it would end the process's use of the GPU
            return op(args[0].cpu(), *args[1:], **kwargs)
        for tensor in written_tensors(op, args, kwargs):
            if address(tensor) not in self._made_here and (place := place_of(tensor)) not in self.originals:
                self.originals[place] = tensor.data, tensor.clone()
        # Inputs may be made up, or a cache full. An extension may reject CPU tensors, so only a cache is worth that.
        if self.originals or not is_extension_op(op):
            check_indices(op, args, kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags:
            result = self._drawn(op, args, kwargs)
        else:
            result = op(*acceptable(op, args), **kwargs)
        given = set(map(address, leaves(torch.Tensor, (args, kwargs))))
        self._made_here.update(set(map(address, leaves(torch.Tensor, result))) - given)
        return result

    def _drawn(self, op: Any, args: Any, kwargs: Any) -> Any:
        """To save and restore torch's own generator would make another thread repeat its draws."""
        names = [parameter.name for parameter in op._schema.arguments]
        tensors = leaves(torch.Tensor, (args, kwargs))
        if "generator" in names and tensors:
            device = tensors[0].device
            if device not in self._generators:
                self._generators[device] = torch.Generator(device).manual_seed(0)
            return op(*args[: names.index("generator")], **{**kwargs, "generator": self._generators[device]})
        if op is torch.ops.aten.native_dropout.default:  # which takes no generator
            with self:
                return decomposition_table[op](*args, **kwargs)
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE):
            with self:  # such as `rand`, which calls `uniform_`
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        return op(*args, **kwargs)


def is_assertion(function: Any) -> bool:
    return str(getattr(function, "__name__", "")).partition(".")[0] == "_assert_async"


def address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def place_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The same for tensors that are the same memory."""
    if tensor.layout != torch.strided:
        return (id(tensor),)
    return address(tensor), tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.dtype


@contextlib.contextmanager
def writes_undone() -> Iterator[Contained]:
    mode = Contained()
    try:
        with ONE_THREAD, mode:
            yield mode
    finally:
        with torch.inference_mode():  # the one mode in which any tensor may be written
            for tensor, original in reversed(mode.originals.values()):
                tensor.copy_(original)
