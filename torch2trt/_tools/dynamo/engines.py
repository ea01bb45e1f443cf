"""Converts a part's operations as `torch2trt()` converts a model, and passes a call's values to the result."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import torch

from ..._base.errors import ConversionError, Location, Problem, report
from ..._base.trees import leaves, replace_leaves
from ..._capture.inputs import fresh_values
from ..._capture.isolation.indices import IndexGuard
from ..._capture.locations import Locator, call_model, run_at
from ..._capture.rehearsal.runs import isolated
from ..._capture.saved_programs.fused_attention import UNFUSED
from ..._driver.pipeline import convert, rehearse_conversion
from ..._ir.options import Options
from ..._ir.signature import Signature
from ..._runtime import executor_for
from ..._runtime.lost_digits import with_digits_checked
from ..entrance import options_for
from ..reference import evaluated
from . import ranges
from .graph import Graph, Op, Schedule, Values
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
        ops = [replace(op, function=UNFUSED.get(op.title, op.function)) for op in source.ops]
        self.schedule = Schedule(list(map(_Located, ops)), source.results)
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
    call: Callable[[Sequence[Any], Callable[[], None]], Any]  # as `Executor.overlapped`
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

    def __call__(self, values: Values, meanwhile: Callable[[], None]) -> Any:
        return self.call(self.arguments.inputs(values), meanwhile)


class Conversion:
    """Of one part, on one call's values."""

    def __init__(self, source: Source, values: Values, graph: Graph, settings: Settings) -> None:
        self._source, self._values, self._graph, self._settings = source, values, graph, settings
        self._lengths = ranges.lengths_for(source.reads, values, graph)

    def widest_engine(self, served: ranges.Range) -> PartEngine:
        """Raises `ConversionError` if the part does not convert even at this call's shapes."""
        if problem := self._failure_at(self._lengths):
            raise report("this part", [problem])
        *wider, exact = ranges.candidates(
            self._graph.symbols, self._lengths, served, lambda at: not self._failure_at(at)
        )
        for chosen in wider:
            try:
                return self._engine(chosen)
            except ConversionError:
                if chosen is wider[0]:
                    rehearse_conversion(*self._request(exact))  # if the range is not at fault, no other need be tried
        return self._engine(exact)

    def _model(self, chosen: ranges.Range) -> tuple[CompiledPart, list[torch.Tensor], list[Sequence[Any]]]:
        """With its samples, and the expressions for their sizes."""
        arguments = Arguments.of(self._source, self._values, self._graph, chosen)
        sizes: list[Sequence[Any]] = [self._graph.sizes[name] for name in (*arguments.tensors, *arguments.carried)]
        return CompiledPart(self._source, arguments), [x.detach() for x in arguments.inputs(self._values)], sizes

    def _failure_at(self, lengths: ranges.Lengths) -> Problem | None:
        """A conversion runs the part on made-up values, at shapes that nobody has asked for.

        On a GPU, an index out of range there would end the process's use of it. So these are tried with care first.
        """
        model, samples, sizes = self._model({key: (self._lengths[key], lengths[key]) for key in lengths})
        try:
            with isolated():
                inputs = fresh_values(
                    samples, [ranges.shape_at(x.shape, own, lengths) for x, own in zip(samples, sizes)]
                )
                with IndexGuard():  # type: ignore[no-untyped-call]
                    call_model(model, inputs)
        except Exception as error:  # an op may reject shapes or values with any kind
            what = f"It cannot be checked, since it fails on other values like this call's: {error}"
            return Problem(what, Locator(model).of_error(error))
        return None

    def _request(self, chosen: ranges.Range) -> tuple[CompiledPart, list[torch.Tensor], Options]:
        model, samples, sizes = self._model(chosen)
        least, greatest = zip(*(ranges.ends_of(x.shape, own, chosen) for x, own in zip(samples, sizes)))
        keywords = {"min_shapes": list(least), "max_shapes": list(greatest), "keep_network": self._settings.reference}
        return model, samples, options_for(model, samples, {**self._settings.keywords, **keywords})

    def _engine(self, chosen: ranges.Range) -> PartEngine:
        engine = convert(*self._request(chosen))
        assert engine.signature is not None
        evaluate = evaluated(engine) if self._settings.reference else None
        run = (lambda inputs, meanwhile: evaluate(inputs)) if evaluate else executor_for(engine).overlapped
        call = with_digits_checked(engine.signature, run)
        return PartEngine(engine.signature, Arguments.of(self._source, self._values, self._graph, chosen), chosen, call)
