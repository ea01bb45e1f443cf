"""Converts a part's operations as `torch2trt()` converts a model, and passes a call's values to the result."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import torch

from ..._base.errors import ConversionError, Location
from ..._base.trees import leaves, replace_leaves
from ..._capture.locations import run_at
from ..._driver.pipeline import convert, rehearse_conversion
from ..._ir.options import Options
from ..._ir.signature import Signature
from ..._runtime import executor_for
from ..entrance import options_for
from ..reference import evaluated
from . import ranges
from .graph import ARGUMENTS, Graph, Op, Schedule, Values
from .settings import Settings

_LONGEST_CARRIER = 1 << 20


class NoInput(ConversionError):
    """The part computes only with weights and numbers."""


class Source(NamedTuple):
    ops: Sequence[Op]
    reads: Sequence[str]  # but for the constants
    constants: Mapping[str, torch.Tensor]
    results: Mapping[str, Sequence[Sequence[int]]]  # with the order of each tensor's axes


@dataclass(frozen=True)
class Arguments:
    """How the values that a part reads reach its engine, which takes only tensors."""

    tensors: list[str]
    carried: list[str]  # each is passed as the length of a further tensor
    lengths: dict[str, tuple[int, int]]  # the dynamic numbers: which input and axis has each
    fixed: dict[str, Any]  # the other numbers, which are built in
    device: torch.device

    @staticmethod
    def of(source: Source, values: Values, graph: Graph, chosen: ranges.Range) -> Arguments:
        tensors = [name for name in source.reads if isinstance(values[name], torch.Tensor)]
        axes = {size: (n, axis) for n, name in enumerate(tensors) for axis, size in enumerate(graph.sizes[name])}
        carried: list[str] = []
        lengths, fixed = {}, {}
        for name in [name for name in source.reads if name not in tensors]:
            value, size = values[name], graph.sizes[name][0]
            if size is None or not 0 < value <= _LONGEST_CARRIER or _is_fixed(value, size, chosen):
                fixed[name] = value
                continue
            if size not in axes:
                axes[size] = len(tensors) + len(carried), 0
                carried.append(name)
            lengths[name] = axes[size]
        every = [*(values[name] for name in tensors), *source.constants.values()]
        if not (tensors or carried):
            raise NoInput("It reads none of the call's tensors, and an engine needs an input.")
        return Arguments(tensors, carried, lengths, fixed, every[0].device if every else _default_device())

    def shapes(self, values: Values) -> list[Sequence[int]]:
        return [*(values[name].shape for name in self.tensors), *((values[name],) for name in self.carried)]

    def inputs(self, values: Values) -> list[torch.Tensor]:
        carriers = (torch.zeros(values[name], dtype=torch.int32, device=self.device) for name in self.carried)
        return [*(values[name] for name in self.tensors), *carriers]


def _is_fixed(value: int, size: Any, chosen: ranges.Range) -> bool:
    least, greatest = ranges.ends_of([value], [size], chosen)
    return least == greatest


def _default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass(frozen=True)
class _Located:
    """To a conversion, each operation is a submodule of its own name. So a refusal says which it is."""

    op: Op

    @property
    def reads(self) -> Sequence[str]:
        return self.op.reads

    @property
    def makes(self) -> Sequence[str]:
        return self.op.makes

    def run(self, values: Values) -> None:
        run_at(partial(Location, self.op.location.file, self.op.location.line, self.op.name), self.op.run, values)


class CompiledPart(torch.nn.Module):
    """What is converted."""

    def __init__(self, source: Source, arguments: Arguments) -> None:
        super().__init__()
        self.schedule = Schedule(list(map(_Located, source.ops)), source.results)
        self.known, self.results = {**source.constants, **arguments.fixed}, source.results
        self.tensors, self.lengths = arguments.tensors, arguments.lengths

    def forward(self, *inputs: torch.Tensor) -> list[Any]:
        values = {**self.known, **dict(zip(self.tensors, inputs))}
        values.update({name: inputs[number].shape[axis] for name, (number, axis) in self.lengths.items()})
        self.schedule.run(values)
        return [_in_order(values[name], orders) for name, orders in self.results.items()]


def _in_order(result: Any, orders: Sequence[Sequence[int]]) -> Any:
    pairs = zip(leaves(torch.Tensor, result), orders)
    return replace_leaves(
        torch.Tensor, [y if order == sorted(order) else y.permute(list(order)) for y, order in pairs], result
    )


@dataclass(eq=False)
class PartEngine:
    signature: Signature
    arguments: Arguments
    range: ranges.Range
    call: Callable[[Sequence[Any]], Any]
    _taken: Any = None  # the last shapes that passed

    def takes(self, values: Values) -> bool:
        if any(repr(values[name]) != repr(value) for name, value in self.arguments.fixed.items()):  # 0.0 is not -0.0
            return False
        if (shapes := self.arguments.shapes(values)) != self._taken:
            try:
                self.signature.check_shapes(shapes)
            except ValueError:
                return False
            self._taken = shapes
        return True

    def covers(self, other: PartEngine) -> bool:
        pairs = zip(self.signature.inputs, other.signature.inputs)
        return self.arguments == other.arguments and all(
            a.accepts(b.min_shape) and a.accepts(b.max_shape) for a, b in pairs
        )

    def __call__(self, values: Values) -> Any:
        return self.call(self.arguments.inputs(values))


def converted(source: Source, values: Values, graph: Graph, served: ranges.Range, settings: Settings) -> PartEngine:
    """For the widest range that converts. What does not convert even at this call's shapes raises."""
    sizes = [size for name in source.reads for size in graph.sizes[name] if size is not None]
    symbols = {key: graph.symbols[key] for size in sizes for key in size.free_symbols if key in graph.symbols}
    *wider, exact = ranges.candidates(symbols, ranges.lengths_in(symbols, values[ARGUMENTS]), served)

    def request(chosen: ranges.Range) -> tuple[Arguments, tuple[CompiledPart, list[torch.Tensor], Options]]:
        arguments = Arguments.of(source, values, graph, chosen)
        model, samples = CompiledPart(source, arguments), [x.detach() for x in arguments.inputs(values)]
        names = [*arguments.tensors, *arguments.carried]
        least, greatest = zip(*(ranges.ends_of(x.shape, graph.sizes[name], chosen) for name, x in zip(names, samples)))
        keywords = {"min_shapes": list(least), "max_shapes": list(greatest), "keep_network": settings.reference}
        return arguments, (model, samples, options_for(model, samples, {**settings.keywords, **keywords}))

    def engine_for(chosen: ranges.Range) -> PartEngine:
        arguments, conversion = request(chosen)
        engine = convert(*conversion)
        assert engine.signature is not None
        call = evaluated(engine) if settings.reference else partial(executor_for(engine), cuda_graphs=None)
        return PartEngine(engine.signature, arguments, chosen, call)

    for chosen in wider:
        try:
            return engine_for(chosen)
        except ConversionError:
            if chosen is wider[0]:
                rehearse_conversion(*request(exact)[1])  # if the range is not at fault, no other need be tried
    return engine_for(exact)
