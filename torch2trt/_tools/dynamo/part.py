"""A run of operations that engines compute, and that PyTorch computes in any call which no engine can take."""

from __future__ import annotations

import operator
import re
import threading
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Callable, Collection, Sequence

import torch

from ..._base.errors import ConversionError, warn_caller
from ..._base.trees import leaves, replace_leaves
from ..._numerics import REFUSALS
from .engines import Conversion, PartEngine, Source
from .graph import Graph, Op, Ref, Schedule, Values, picker
from .settings import Settings
from .trial import NEEDS_GRADIENTS, Seen, needs_gradients
from .weights import Weights

MOST_REBUILDS = 16
_NUMBER = re.compile(r"-?\d[\d.e+-]*")
_GIVEN_UP = f"It has been rebuilt {MOST_REBUILDS} times, for other shapes, numbers or weights."
_IN_A_GRAPH = (
    "The replays of a CUDA graph would not notice new weights. If those stay as they are, "
    'pass options={"compare_weights": False}.'
)


@dataclass
class _Instance:
    """The engines for one set of weights. Dynamo gives all the models of a class one graph."""

    weights: Weights
    engines: list[PartEngine] = field(default_factory=list)


class Part:
    def __init__(self, seen: Sequence[Seen], needed: Collection[str], graph: Graph, settings: Settings) -> None:
        """`needed` are the values that are read after it."""
        self.ops = [each.op for each in seen]
        made = {op.name for op in self.ops}
        self.reads = list(dict.fromkeys(name for op in self.ops for name in op.reads if name not in made))
        self.makes = [op.name for op in self.ops if op.name in needed]
        self.results, views = _results_and_views(seen, self.makes)
        self.calls_in_pytorch: Counter[str] = Counter()  # by their reasons
        self._first_reasons: dict[str, str] = {}  # of those that differ only in their numbers
        self._in_pytorch = Schedule(self.ops, {*self.makes, *self.reads})
        self._views = Schedule(views, {*self.makes, *self.reads})
        self._graph, self._settings = graph, settings
        self._constants: list[str] = []
        self._parameters: list[str] = []
        self._pick_parameters = picker(())
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._rebuilds = 0
        self._failures: dict[str, str] = {}  # why there is no engine for these shapes and numbers
        self._lock = threading.RLock()

    @property
    def engines(self) -> list[PartEngine]:
        return [engine for instance in self._instances.values() for engine in instance.engines]

    def build(self, values: Values) -> None:
        """Its first engine. Raises `ConversionError`."""
        tensors = [name for name in self.reads if isinstance(values[name], torch.Tensor)]
        self._parameters = [name for name in tensors if isinstance(values[name], torch.nn.Parameter)]
        self._pick_parameters = picker(self._parameters)
        self._constants = [name for name in tensors if name in self._graph.weights]
        self._add_engine(values)

    def run(self, values: Values) -> None:
        with self._lock:
            reason = self._run_an_engine(values)
        if not reason:
            return self._views.run(values)
        self._in_pytorch.run(values)  # which raises, if the inputs are wrong for the model too
        kind = self._first_reasons.setdefault(_NUMBER.sub("", reason), reason)
        self.calls_in_pytorch[kind] += 1
        if self.calls_in_pytorch[kind] == 1:
            warn_caller(f"The part that starts in {self.ops[0].location} ran in PyTorch, not in its engine. {reason}")

    def _run_an_engine(self, values: Values) -> str:
        """Says why not, if it cannot."""
        if torch.is_grad_enabled() and needs_gradients([values[name] for name in self.reads]):
            return NEEDS_GRADIENTS
        instance = self._instances.get(self._key(values))
        engine = instance and next((each for each in instance.engines if each.takes(values)), None)
        if instance:
            if instance.weights.are_out_of_sight:
                return _IN_A_GRAPH
            launch = partial(self._launch, engine, values) if engine else lambda meanwhile: None
            try:
                holds = instance.weights.hold_during(values, launch)
            except REFUSALS as refusal:
                if not instance.weights.changed(values):
                    return str(refusal)
                holds = False
            if holds and engine:
                return ""
            if not holds:
                self._forget(values, instance.weights.changed(values))
        return self._rebuild_and_run(values, is_rebuild=instance is not None)

    def _rebuild_and_run(self, values: Values, is_rebuild: bool) -> str:
        """The first engine for another model of the same class is no rebuild, unless an earlier model has gone."""
        gone = [key for key, each in self._instances.items() if each.weights.are_gone]
        for key in gone:
            del self._instances[key]
        call = repr([getattr(values[name], "shape", values[name]) for name in self.reads])
        if call in self._failures:
            return self._failures[call]
        self._rebuilds += is_rebuild or bool(gone)
        if self._rebuilds > MOST_REBUILDS:
            return _GIVEN_UP
        try:
            self._launch(self._add_engine(values), values)
        except ConversionError as error:
            return self._failures.setdefault(call, f"It could not be rebuilt: {error}")
        except REFUSALS as refusal:
            return str(refusal)
        return ""

    def _key(self, values: Values) -> tuple[int, ...]:
        return tuple(map(id, self._pick_parameters(values)))

    def _forget(self, values: Values, changed: set[str]) -> None:
        """Buffers that change while the parameters stay are state, such as a cache. They are inputs from now on."""
        del self._instances[self._key(values)]
        if changed.isdisjoint([*self._parameters, *self._graph.in_modules]):
            self._constants = [name for name in self._constants if name not in changed]

    def _add_engine(self, values: Values) -> PartEngine:
        constants, instance = {name: values[name] for name in self._constants}, self._instances.get(self._key(values))
        source = Source(self.ops, [name for name in self.reads if name not in constants], constants, self.results)
        served = instance.engines[0].range if instance else {}
        engine = Conversion(source, values, self._graph, self._settings).widest_engine(served)
        instance = instance or _Instance(Weights(constants, self._settings.compare_weights))
        instance.engines = [engine, *(other for other in instance.engines if not engine.covers(other))]
        self._instances[self._key(values)] = instance
        return engine

    def _launch(self, engine: PartEngine, values: Values, meanwhile: Callable[[], None] = lambda: None) -> None:
        """An engine's tensors are contiguous. So it gives each with its axes in the order that eager stores them in."""
        for (name, orders), result in zip(self.results.items(), engine(values, meanwhile)):
            tensors = map(_restored, leaves(torch.Tensor, result), orders)
            values[name] = replace_leaves(torch.Tensor, tensors, result)


def _restored(y: torch.Tensor, order: list[int]) -> torch.Tensor:
    return y if order == sorted(order) else y.permute([order.index(axis) for axis in range(len(order))])


def _results_and_views(seen: Sequence[Seen], needed: Sequence[str]) -> tuple[dict[str, list[list[int]]], list[Op]]:
    """An engine gives only new tensors. PyTorch then takes the views of those, which share memory as in eager."""
    wanted, results, views = set(needed), {}, []
    of_new_tuples = {each.op.name for each in seen if each.is_new and len(each.orders) > 1} - wanted
    picks = Counter(each.op.args for each in seen if _picks_from(each.op, of_new_tuples))
    for op, is_new, same_as, orders in reversed(seen):
        if op.name not in wanted:
            continue
        if is_new or (_picks_from(op, of_new_tuples) and picks[op.args] == 1):
            results[op.name] = orders
        else:
            views.append(Op(op.name, _itself, (Ref(same_as),), {}, [same_as]) if same_as else op)
            wanted.update(views[-1].reads)
    return dict(reversed(results.items())), views[::-1]


def _picks_from(op: Op, tuples: Collection[str]) -> bool:
    return op.function is operator.getitem and op.reads[0] in tuples and isinstance(op.args[1], int)


def _itself(value: Any) -> Any:
    return value
