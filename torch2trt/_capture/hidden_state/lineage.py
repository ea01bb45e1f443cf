"""Numbers each tensor of an eager run by how it was computed, so that runs compare exactly, whatever their values."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Callable, ContextManager

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ..._base.errors import Location
from ..._base.trees import leaves, map_leaves
from ..._ir.schemas import acceptable, by_name, written_tensors
from ..isolation.tensors import address, place_of
from ..patching import patched

_OVERWRITES = ("copy_", "fill_", "zero_")


@dataclass(frozen=True)
class Influence:
    """Something that differs from call to call, and the line that used it."""

    source: str
    location: Location | None = None


class Reaches(BaseException):
    """It may reach the result. This is no `Exception`, so that a model's own `except` cannot take another path."""

    def __init__(self, influence: Influence) -> None:
        super().__init__(influence.source)
        self.influence = influence


@dataclass(frozen=True)
class _Origin:
    """Of a storage's contents."""

    number: int | None  # None for what owes nothing to an input, which is known by its values
    call: int = 0  # whose inputs it comes from
    influence: Influence | None = None
    is_counted: bool = False  # its shape may follow the inputs' values


class Lineage(TorchDispatchMode):
    def __init__(self, locate: Callable[[], Location]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: dict[int, Location] = {}  # of this call, by their numbers
        self._locate = locate
        self._call = 0
        self._origins: dict[int, _Origin] = {}  # by storage. What was there before the first call has none
        self._imposed: Influence | None = None

    def start_call(self, inputs: list[torch.Tensor]) -> None:
        self._call, self.steps = self._call + 1, {}
        for number, tensor in enumerate(inputs):
            self._set(tensor, _Origin(number, self._call))

    def describe(self, tensor: torch.Tensor) -> Any:
        origin = self._origins.get(_storage_of(tensor))
        if origin is None:
            return place_of(tensor)
        if origin.number is not None:
            return origin.number, place_of(tensor)[1:]
        # torch 2.1 leaves function modes on while it indexes. They would take the copy for what last lay there.
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            contents = tensor.detach().resolve_conj().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
            return tuple(tensor.shape), tensor.dtype, hash(contents.view(torch.uint8).numpy().tobytes())

    def is_from_inputs(self, tensor: torch.Tensor) -> bool:
        return self._origin_of(tensor).call > 0

    def is_counted(self, tensor: torch.Tensor) -> bool:
        return self._origin_of(tensor).is_counted

    def mark(self, tensor: torch.Tensor, influence: Influence) -> None:
        self._set(tensor, replace(self._origin_of(tensor), influence=influence))

    def influence_on(self, tree: Any) -> Influence | None:
        for origin in map(self._origin_of, leaves(torch.Tensor, tree)):
            if origin.influence:
                return origin.influence
            if 0 < origin.call < self._call:
                return Influence("a tensor kept from an earlier call")
        return None

    def placed(self, influence: Influence) -> Influence:
        return influence if influence.location else replace(influence, location=self._locate())

    def under(self, influence: Influence) -> ContextManager[None]:
        """Whatever is made or written in this block has the influence."""
        return patched([(self, "_imposed", influence)])

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        written = written_tensors(op, args, kwargs)
        is_new = op.overloadpacket.__name__.startswith("lift_fresh")  # from Python's or NumPy's values
        if op.is_view and not is_new:
            result = op(*args, **kwargs)
            # Under inference mode `reshape` and its like arrive whole, and may copy.
            if set(map(_storage_of, leaves(torch.Tensor, result))) <= {_storage_of(args[0])}:
                return result
        origin = _Origin(None, 0, self._imposed) if is_new else self._origin_from(op, _read_arguments(op, args, kwargs))
        result = op(*acceptable(op, args), **kwargs)
        if origin.influence and isinstance(result, (bool, int, float, complex)):
            raise Reaches(origin.influence)
        given = set() if is_new else set(map(_storage_of, leaves(torch.Tensor, (args, kwargs))))
        made = [tensor for tensor in leaves(torch.Tensor, result) if _storage_of(tensor) not in given]
        for index, tensor in enumerate([*written, *made]):
            self._set(tensor, origin if origin.number is None else replace(origin, number=hash((origin.number, index))))
        if "empty" in op.overloadpacket.__name__.split("_"):
            result.zero_()  # or it would differ from run to run
        return result

    def _origin_from(self, op: Any, arguments: dict[str, Any]) -> _Origin:
        influence = self._imposed or self.influence_on(arguments)
        influence = influence and self.placed(influence)
        calls = [origin.call for origin in map(self._origin_of, leaves(torch.Tensor, arguments)) if origin.call]
        if not calls:
            return _Origin(None, 0, influence)
        number = hash(repr((op.name(), map_leaves(torch.Tensor, self.describe, arguments))))
        self.steps.setdefault(number, self._locate())
        is_counted = _makes_a_count(op, arguments) or any(map(self.is_counted, leaves(torch.Tensor, arguments)))
        return _Origin(number, min(calls), influence, is_counted)

    def _origin_of(self, tensor: torch.Tensor) -> _Origin:
        is_real = not isinstance(tensor, FakeTensor)  # an exported program keeps its shapes in fake ones
        return (is_real and self._origins.get(_storage_of(tensor))) or _Origin(None)

    def _set(self, tensor: torch.Tensor, origin: _Origin) -> None:
        if _storage_of(tensor):
            self._origins[_storage_of(tensor)] = origin


def _storage_of(tensor: torch.Tensor) -> int:
    """A mask that keeps no rows gives a tensor with no address."""
    with torch._C.DisableTorchFunction():  # or torch 2.1, while it indexes, would show this question as the model's
        is_empty = tensor.layout == torch.strided and not tensor.numel()
        return address(tensor) or (-tensor.untyped_storage()._cdata if is_empty else 0)


def _makes_a_count(op: Any, arguments: dict[str, Any]) -> bool:
    if op is torch.ops.aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in leaves(torch.Tensor, arguments["indices"]))
    return torch.Tag.dynamic_output_shape in op.tags or op.name() == "torchvision::nms"


def _read_arguments(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """By name. A tensor whose values play no part is left as its shape."""
    given, name = by_name(op, args, kwargs), op.overloadpacket.__name__
    if name.startswith("new_") or name.endswith("_like"):
        return {**given, "self": tuple(args[0].shape)}
    target = "self" if name in _OVERWRITES else "out"
    if isinstance(x := given.get(target), torch.Tensor) and x.layout == torch.strided:
        is_whole = x.numel() * x.element_size() == x.untyped_storage().nbytes()
        return {**given, target: (tuple(x.shape), x.dtype)} if is_whole else given
    return given
