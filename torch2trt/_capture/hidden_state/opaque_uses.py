"""Makes unknown whatever comes out of an opaque object, an extension's function or an extension's op.

An object whose pickle never changes is a constant. So is what a custom converter stands for, on its author's word.
"""

from __future__ import annotations

import contextlib
import operator
import sys
from typing import Any, Callable, Iterator

import numpy
import torch
from torch.overrides import TorchFunctionMode

from ..._base.trees import leaves, map_leaves
from ..._ir.user_converters import ATEN_CONVERTERS
from ..isolation.chance import Outside
from ..isolation.holders import Cached, Holder
from ..isolation.opaque import MEMOISED, is_extension_function, is_extension_op, state_of
from ..isolation.sandbox import Sandbox
from ..isolation.snapshot import Snapshot
from ..isolation.system_calls import asker, is_used
from ..rehearsal.interception import Interceptor
from .lineage import Influence
from .unknowns import Course, Unknown, computed

_VALUE_READS = ("item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__")
_COMPARISONS = ("equal", "allclose", "is_nonzero", "__contains__")


class Absent(Outside):
    """The source of a None that is tried in the place of what an object tells. A model may fail on that."""


class OpaqueUses:
    def __init__(self, sandbox: Sandbox, course: Course) -> None:
        self._sandbox, self._course = sandbox, course
        self._interceptor = Interceptor(sandbox.model, has_run=True)
        self._states: dict[Any, bytes | None] = {}  # by place. None once it is known to change, or cannot be read
        self._fronts: list[tuple[Holder, Any, Any, Any]] = []  # each place, its object, and what stands there

    def note(self, state: Snapshot) -> bool:
        """Whether another object has turned out to be no constant."""
        is_news = False
        for holder, key in state.opaque(self._sandbox.code_run()):
            place, item = (holder.route, key), holder.saved[key]
            if self._states.get(place, b"") is not None:
                now = None if type(item) is MEMOISED else state_of(item)
                self._states[place] = now if self._states.get(place, now) == now else None
                is_news |= self._states[place] is None
        return is_news

    def source(self) -> str:
        """To blame for an error. Compiled code rejects what stands in front of its argument."""
        names = dict.fromkeys(holder.name_of(key) for holder, key, _, _ in self._fronts)
        return Outside(f"what {' or '.join(list(names)[:3])} keeps") if names else ""

    @contextlib.contextmanager
    def followed(self, state: Snapshot) -> Iterator[None]:
        ops = _ExtensionOps(self._course)

        def custom_call(registration: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            args, kwargs = map_leaves(_Front, _behind, (args, kwargs))
            ops.is_paused = True
            self._swap(is_in_front=False)
            try:
                return function(*args, **kwargs)
            finally:
                ops.is_paused = False
                self._swap(is_in_front=True)

        made: dict[int, _Front] = {}
        self._fronts = []
        for holder, key in state.opaque(self._sandbox.code_run()):
            if self._states.get((holder.route, key)) is None:
                item = holder.saved[key]
                made.setdefault(id(item), _Front(item, Outside(f"what {holder.name_of(key)} keeps"), self._course))
                if type(holder) is Cached and holder.parent:
                    self._fronts.append((holder.parent, holder.key, holder.item, _handing_out(holder.item, made)))
                else:
                    self._fronts.append((holder, key, item, made[id(item)]))
        with self._interceptor.routed_to(custom_call), ops:
            self._swap(is_in_front=True)
            try:
                yield
            finally:
                self._swap(is_in_front=False)

    def _swap(self, is_in_front: bool) -> None:
        for holder, key, item, front in self._fronts:
            old, new = (item, front) if is_in_front else (front, item)
            if type(item) is MEMOISED and type(front) is _Front:  # its calls are its function's
                vars(item).pop("cache_info", None)
                vars(item).update({"cache_info": front.cache_info} if is_in_front else {})
            elif holder.current(key) is old:
                holder.put(key, new)


class _Front(Unknown):
    """Stands in front of an object, or of one of its methods. What the model does not use is left as it is."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._value, name)
        return _Front(value, self._source, self._course) if callable(value) else self._answer(value, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Unknown.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(self._value, name, _behind(value))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function, arguments = self._value, map_leaves(Unknown, _behind, (args, kwargs))
        given, named = map_leaves(_Front, _behind, (args, kwargs))
        arrays = [(array, array.tobytes()) for array in leaves(numpy.ndarray, arguments)]
        if is_extension_function(function):
            result = computed(function, *given, **named)
            if leaves(torch.Tensor, result) and leaves(torch.Tensor, arguments):  # as an op would
                return result
        else:
            with self._course.lineage.under(self._course.lineage.placed(Influence(self._source))):
                result = computed(function, *given, **named)
        if any(array.tobytes() != before for array, before in arrays):
            self._course.lose(self._source)
        return self._answer(result, getattr(function, "__name__", ""))

    def __bool__(self) -> bool:
        can_be_false = any(hasattr(type(self._value), name) for name in ("__bool__", "__len__"))
        return not can_be_false or bool(self._value) != self._course.flips(self._source, sys._getframe(1))

    def __len__(self) -> int:
        return operator.index(self._answer(len(self._value), "len"))

    def __iter__(self) -> Any:
        self._course.lose(self._source)  # the number of turns cannot be tried
        return iter(self._value)

    def __next__(self) -> Any:
        return self._answer(next(self._value), "next")

    def __contains__(self, item: Any) -> bool:
        return (_behind(item) in self._value) != self._course.flips(self._source, sys._getframe(1))

    def __enter__(self) -> Any:
        entered = self._value.__enter__()
        return self if entered is self._value else self._answer(entered, "__enter__")

    def __exit__(self, *error: Any) -> Any:
        return self._value.__exit__(*error)

    def _answer(self, value: Any, name: str) -> Any:
        """A library needs the real value, and nothing can stand for None. So the uses of those cannot be followed."""
        frame, course = sys._getframe(), self._course
        if not course.is_running or not is_used(name, frame):
            return value
        if value is None or not asker(frame):
            course.lose(self._source)
        # No stand-in can answer `is None` or `is True`, or see where that is asked.
        if type(value) is bool:
            return value != course.flips(self._source, asker(frame) or frame)
        if course.flips(Absent(self._source), asker(frame) or frame):
            return None  # as it may be on a later call
        return _unknown(value, self._source, course)


class _ExtensionOps(TorchFunctionMode):
    """An op from tensors to tensors is a function of its operands, as torch demands. Python may not read its result."""

    def __init__(self, course: Course) -> None:
        super().__init__()
        self.is_paused = False
        self._course = course
        self._made: dict[int, tuple[torch.Tensor, Outside]] = {}  # holds each tensor, so that its id stays its own

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, tensors = function(*args, **(kwargs or {})), leaves(torch.Tensor, (args, kwargs))
        source = next((self._made[id(tensor)][1] for tensor in tensors if id(tensor) in self._made), None)
        if source and getattr(function, "__name__", "") in (*_VALUE_READS, *_COMPARISONS):
            self._course.lose(source)
        if is_extension_op(function) and not self.is_paused and not _has_converter(function):
            source = Outside(f"what the op {function} keeps")
            if result is not None and not (tensors and leaves(torch.Tensor, result)):
                return _unknown(result, source, self._course)
        if source:
            self._made.update((id(tensor), (tensor, source)) for tensor in leaves(torch.Tensor, result))
        return result


def _handing_out(cached: Callable[..., Any], fronts: dict[int, Any]) -> Callable[..., Any]:
    """Nothing can be put into an `lru_cache`, so its results are exchanged on their way out."""
    return lambda *args, **kwargs: fronts.get(id(result := cached(*args, **kwargs)), result)


def _has_converter(op: Any) -> bool:
    return any(op in (known, getattr(known, "overloadpacket", None)) for known in ATEN_CONVERTERS)


def _unknown(value: Any, source: str, course: Course) -> Any:
    """Text too is an `Unknown`, so that no use of it goes unseen."""
    if type(value) is not Unknown and issubclass(type(value), torch.Tensor):
        course.lineage.mark(value, course.lineage.placed(Influence(source)))
        return value
    return value if type(value) is Unknown else Unknown(value, source, course)


def _behind(value: Any) -> Any:
    return value._value if issubclass(type(value), Unknown) else value
