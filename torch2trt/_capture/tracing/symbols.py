"""Symbolic sizes during a trace, and every question that is asked about them."""

from __future__ import annotations

import contextlib
import gc
import logging
import sys
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Callable, ContextManager, Iterator, Mapping, Sequence

import numpy as np
import sympy
import torch
import torch._functorch.config
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, SymNode  # type: ignore[attr-defined]
from torch.utils._sympy.value_ranges import ValueRanges

from ..._base.errors import Location
from ..._base.trees import leaves
from ..._ir.graph import Node
from ..._ir.schemas import SYMBOLIC
from ..._ir.sizes import MOST_VALUES, AxisRanges, Dim, Lengths, Size, evaluate, is_float
from ..patching import ONE_THREAD, patched
from .float_sizes import in_pythons_order
from .translation import Translation, UnknownArithmetic

_ABOUT_STRIDES = "IsNonOverlappingAndDenseIndicator"


@dataclass
class Guard:
    """An answer about sizes on which the trace went on."""

    test: Size
    location: Location
    from_model: bool  # asked by the model's own code, not inside one of torch's functions
    is_reading: bool = False  # of the size as a plain number, and no comparison
    askers: dict[Node | None, None] = field(default_factory=dict)  # the ops that asked; None for code between ops


class _AnsweringShapeEnv(ShapeEnv):
    """Answers each question from the traced lengths and learns nothing from it.

    torch's own ShapeEnv remembers that, say, a convolution asked whether the batch is 1. It then answers the
    model's `if x.shape[0] == 1` without a guard.
    """

    def __init__(self, answer: Callable[[Any], Any]) -> None:
        super().__init__(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False)
        self._answer = answer

    def evaluate_expr(self, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:
        return self._answer(orig_expr)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """In torch 2.5 and before, a garbage collection can strip the attributes of a fake tensor that only C++ holds."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def frozen(number: Any) -> Any:
    """Its traced value, with a guard. In torch 2.1, `float` cannot take a symbolic number."""
    if isinstance(number, torch.SymFloat):
        return number.node.guard_float("", 0)
    return int(number) if isinstance(number, torch.SymInt) else number


class Symbols:
    """Makes fake tensors with dynamic axes, and translates between torch's symbolic numbers and `Size`."""

    def __init__(self, locate: Callable[[], Location]) -> None:
        self.ranges = AxisRanges()
        self.named_lengths: list[Lengths] = []  # of the sample, and of the other shapes that eager has run
        self.follows_slices = True  # or else torch traces them in its own way
        self.decides_truths = False  # whether each comparison that the model makes gives a real bool
        self.guards: dict[tuple[Any, bool], Guard] = {}
        self.divisors: dict[Size, Location] = {}  # Python raises where one of these is 0
        self.counts: set[str] = set()  # the axes whose length depends on values
        self.boxes: dict[str, Dim] = {}  # by the count of an NMS, how many boxes it was given
        self.next_count: Any = None  # set while a graph is traced again, so that its counts keep their names
        self.is_inside_torch = False  # whether one of torch's functions is running
        self.asker: Node | None = None  # the op whose result is being worked out
        self.asked_at: Lengths = {}  # at which the model's questions are answered, if not at the greatest lengths
        self.least_room: dict[str, tuple[int, int]] = {}  # another trace's bounds, for a graph to compare with its
        self.branch: Callable[[Size], bool] | None = None  # answers the model's questions about counts
        self.unbranched: set[tuple[str, int]] = set()  # the files and lines that it is not asked about
        self.zeros: dict[Any, Any] = {}  # the counts that are 0 on this path
        self._ones: dict[Any, Any] = {}  # the axes that are 1 to the model alone. torch would take other ways for 1
        self._true_bounds: dict[str, tuple[int, int]] = {}  # of the zeros
        self._given: set[Any] = set()  # the sizes that the model has passed to that function
        self._locate = locate
        self._env = _AnsweringShapeEnv(self._answer)
        self._lengths: dict[Any, Any] = {}
        self._answers: dict[Any, Any] = {}
        self._sizes = Translation()
        self._numbers: dict[Size, Any] = {}
        # Where torch can, it makes an extension that asks for a fake tensor's address raise instead of crash.
        # `check_torch` confirms that this took effect.
        config = torch._functorch.config
        switch = "fake_tensor_allow_unsafe_data_ptr_access"
        with patched([(config, switch, False)] if hasattr(config, switch) else []):
            self.fake_mode = FakeTensorMode(shape_env=self._env, allow_fallback_kernels=False)

    def new_axis(self, name: str, low: int, high: int, traced: int) -> Size:
        if name not in self.ranges.bounds:  # or an earlier path has made it
            self.ranges.bounds[name], asked = (low, high), self.asked_at.get(name)
            self._add_symbol(Size.axis(name), traced if asked in (None, 1) else asked)
            self._ones.update({self._symbol(name): sympy.Integer(1)} if asked == 1 else {})
        return Size.axis(name)

    def new_count(self, most: Dim) -> Size:
        known, self.next_count = self.next_count, None
        if isinstance(known, Size):
            return known
        name, greatest = f"count #{len(self.counts) + 1}", self.ranges.extremes(most)[1]
        self.counts.add(name)
        greatest = max(greatest, self.least_room.get(name, (0, 0))[1])
        is_zero = bool(self.zeros) and not greatest
        count = self.new_axis(name, 0, greatest, 0 if is_zero else max(greatest, 2))
        self.take_as_zero([name] * is_zero)
        return count

    def traced_lengths(self, size: Size) -> Lengths:
        lengths = {**self._lengths, **self._ones, **self.zeros}
        return {name: int(lengths[self._symbol(name)]) for name in size.axes}

    @contextlib.contextmanager
    def on_one_path(self, branch: Callable[[Size], bool] | None) -> Iterator[None]:
        """What `take_as_zero` does lasts until the block ends."""
        bounds = self.ranges.bounds
        with patched([(self, "branch", branch), (self, "zeros", {}), (self, "_true_bounds", {})]):
            try:
                yield
            finally:
                bounds.update(self._true_bounds)

    def take_as_zero(self, counts: Sequence[str]) -> None:
        for name in counts:
            self._true_bounds.setdefault(name, self.ranges.bounds[name])
            self.zeros[self._symbol(name)], self.ranges.bounds[name] = sympy.Integer(0), (0, 0)

    def without_zeros(self, number: Any) -> Any:
        """A plain number, if it depends only on counts that are 0."""
        rest = number.node.expr.xreplace(self.zeros) if isinstance(number, torch.SymInt) else None
        return int(rest) if rest is not None and rest.is_Integer else number

    def trace_at(self, lengths: Lengths) -> Lengths:
        """Gives those that it replaces."""
        before = {name: int(self._lengths[self._symbol(name)]) for name in lengths}
        self._lengths.update({self._symbol(name): sympy.Integer(length) for name, length in lengths.items()})
        self._answers.clear()
        return before

    def renamed(self, size: Size, names: Mapping[str, str]) -> Any:
        """With other counts, in the form that a trace would give it."""
        if size.axes.isdisjoint(names) or size not in self._numbers:
            return size.renamed(names)
        node, symbols = self._numbers[size].node, {}
        for symbol in node.expr.free_symbols:
            if (new := self._sizes.of(symbol).renamed(names)) not in self._numbers:
                self._add_symbol(new, int(self._lengths[symbol]), -1)
            symbols[symbol] = self._numbers[new].node.expr
        kind = type(self._numbers[size])
        return self.size(kind(SymNode(node.expr.xreplace(symbols), self._env, node.pytype, node.hint)))

    def is_counted(self, size: object) -> bool:
        return isinstance(size, Size) and not self.counts.isdisjoint(size.axes)

    def scaled(self, length: Any, factor: Any) -> Any:
        """int(length * factor), which torch computes in double, without freezing a dynamic length or factor."""
        size, by = self.size(length), self.size(factor)
        if isinstance(by, Size):
            with self.questions_set_aside():
                traced = int(frozen(length) * frozen(factor))
            return self.opaque(Size("trunc", (Size("*", (size, by)),)), traced)
        factor = by
        if not isinstance(size, Size):
            return int(size * factor)
        top, bottom = Fraction(factor).limit_denominator(64).as_integer_ratio()
        if Fraction(factor) == Fraction(top, bottom) or self._scales_alike(size, factor, top, bottom):
            return length * top if bottom == 1 else length * top // bottom  # torch can do algebra with this
        truncated = Size("trunc", (Size("*", (size, factor)),))
        if truncated not in self._numbers:
            self._add_symbol(truncated, int(int(length.node.expr.xreplace(self._lengths)) * factor))
        return self._numbers[truncated]

    def opaque(self, size: Size, traced: int) -> Any:
        """An integer of which torch knows only the sign, so that its algebra cannot change how it is rounded."""
        if size not in self._numbers:
            grid, is_exhaustive = self.ranges.grid(size)
            self._add_symbol(size, traced, min(int(evaluate(size, grid).min()), 1) if is_exhaustive else -1)
        return self._numbers[size]

    def size(self, number: Any) -> Any:
        """A `Size`, or a plain number where the value is fixed."""
        if not isinstance(number, SYMBOLIC):
            return number
        size = self._sizes.of(number.node.expr)
        if isinstance(number, torch.SymFloat) and isinstance(size, Size):
            size = Size("float", (size,))
        if isinstance(size, Size):
            self._numbers.setdefault(size, number)
        return size

    def note_divisors(self, size: Any) -> None:
        """Of a number that an op is given. An engine checks its integer division by a count by itself."""
        if not isinstance(size, Size) or size.op == "axis":
            return
        is_inverse = size.op == "**" and not isinstance(size.args[1], Size) and size.args[1] < 0
        divisor = size.args[0] if is_inverse else size.args[1] if size.op in ("/", "//", "%") else None
        if isinstance(divisor, Size) and (is_float(size) or not self.is_counted(divisor)):
            self.divisors.setdefault(divisor, self._locate())
        for arg in size.args:
            self.note_divisors(arg)

    def number(self, size: Any) -> Any:
        """The reverse of `size`."""
        return self._numbers[size] if isinstance(size, Size) else size

    def empty(self, shape: Sequence[Dim], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        with ONE_THREAD, self.questions_set_aside(), self.fake_mode:
            return torch.empty([self.number(length) for length in shape], dtype=dtype, device=device)

    @contextlib.contextmanager
    def faking(self) -> Iterator[None]:
        """Runs ops on fake tensors. torch would log a traceback for each error that it raises."""
        quiet = logging.getLogger(FakeTensorMode.__module__), "disabled", True
        # Up to 2.7, this table turns sym_min and sym_max into branches. `check_torch` confirms that nothing else does.
        module, table = sys.modules[SymNode.__module__], "alternate_impl_if_hinted_methods"
        no_branches: list[Any] = [(module, table, {})] if hasattr(module, table) else []
        with ONE_THREAD:
            floats = in_pythons_order(lambda node: node.shape_env is self._env and not self.is_inside_torch)
            with patched([quiet, *no_branches, *floats]), _no_collection(), self.fake_mode:
                yield

    def as_the_models(self) -> ContextManager[None]:
        """For a function of torch's that hands Python a number, and so leaves no op whose shapes could be checked."""
        return patched([(self, "is_inside_torch", False)])

    def inside_torch(self, arguments: Any = ()) -> ContextManager[None]:
        """Where torch reads a size among the `arguments` as a plain number, the model's result may depend on it."""
        given = {number.node.expr for number in leaves(SYMBOLIC, arguments)}
        return patched([(self, "is_inside_torch", True), (self, "_given", given)])

    @contextlib.contextmanager
    def questions_set_aside(self) -> Iterator[dict[Any, Guard]]:
        """Collects the guards of a block apart from the model's."""
        with patched([(self, "guards", {}), (self, "branch", None)]):
            yield self.guards

    def _symbol(self, axis: str) -> Any:
        return self._numbers[Size.axis(axis)].node.expr

    def _scales_alike(self, size: Size, factor: float, top: int, bottom: int) -> bool:
        low, high = self.ranges.extremes(size)
        if high - low >= MOST_VALUES:
            return False
        lengths = np.asarray(self.ranges.values(size))
        return bool((np.trunc(lengths * factor) == lengths * top // bottom).all())

    def _add_symbol(self, size: Size, traced: int, least: int | None = None) -> None:
        """`least` is 1, 0, or negative for no bound."""
        least = int(not self.is_counted(size)) if least is None else least
        sign = {} if least < 0 else {"positive" if least else "nonnegative": True}
        symbol = sympy.Symbol(f"s{len(self._lengths)}", integer=True, **sign)
        self._lengths[symbol] = sympy.Integer(traced)
        hints = self._env.backed_var_to_val if hasattr(self._env, "backed_var_to_val") else self._env.var_to_val
        hints[symbol] = sympy.Integer(traced)
        # The true bounds would let torch settle questions in silence, and turn ranges into constants.
        self._env.var_to_range[symbol] = ValueRanges(least if sign else -(2**62), 2**62)
        self._sizes.define(symbol, size)
        self._numbers[size] = self._env.create_symintnode(symbol, hint=traced)

    def _answer(self, question: Any) -> Any:
        question = question.xreplace(self.zeros) if self.zeros else question
        if not question.free_symbols:
            return question
        if question not in self._answers:
            self._answers[question] = question.xreplace(self._lengths)
        answer, from_model = self._answers[question], not self.is_inside_torch or question in self._given
        if from_model and self._ones:
            answer = question.xreplace({**self._lengths, **self._ones})
        if from_model and self.branch and (answer is sympy.true or answer is sympy.false):
            test, line = self._sizes.of(question), self._locate()
            if self.is_counted(test) and (line.file, line.line) not in self.unbranched:
                return sympy.true if self.branch(test) else sympy.false
        if (question, from_model) not in self.guards:
            try:
                test = self._sizes.assertion(question, answer)
            except UnknownArithmetic:
                if from_model or _ABOUT_STRIDES not in {type(call).__name__ for call in question.atoms(sympy.Function)}:
                    raise
                return answer  # the graph keeps no strides
            self.guards[question, from_model] = Guard(test, self._locate(), from_model, bool(answer.is_Number))
        self.guards[question, from_model].askers[self.asker] = None
        return answer
