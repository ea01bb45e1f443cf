"""`Net`, the vocabulary that converters speak."""

from __future__ import annotations

import functools
from typing import Any, Collection, Sequence

import torch

from .. import _trt
from .._base.errors import Refused
from .._ir.environment import Environment
from .._ir.graph import Node, Value
from .._ir.routes import Route
from .._ir.safe_indices import SafeIndices
from .._ir.sizes import AxisRanges, Dim, Shape, Size
from .._trt import quirks, weak_typing
from .._trt.plugins import library
from .._trt.plugins.settings import Settings
from . import arithmetic, loops, operators, reductions, shaping, views
from .layers import Layers, Tensor, storage_dtype


class Net(Layers):
    """A network in the making, and the node whose converter is adding to it.

    Most of its methods are the functions of the vocabulary, each of which takes the `Layers` first.
    """

    node: Node
    used: set[Value]  # the values that something reads

    def __init__(
        self, network: Any, uses_half: bool, messages: list[str], ranges: AxisRanges, env: Environment | None = None
    ) -> None:
        super().__init__(network, uses_half, messages, ranges)
        self.uses_half, self.env = uses_half, env or Environment()
        self.has_plain_views = self.env.options.has_first_layers and _trt.has_strong_typing()
        self.edges_between_fences = self.env.options.edges_between_fences if uses_half else None
        self.shares_weights = not self.env.options.refittable  # the next ones may differ
        self.bounds_indices = not self.env.options.must_match_a_network
        self.shields_weights = self.env.options.refittable and bool(quirks.SKIPS_COMPILED_WEIGHTS_IN_A_REFIT)
        self.routes: list[Route] = []
        self.index_faults: list[Tensor] = []  # each call fails unless all are 0
        self.fault_reasons: list[str] = []  # one for each; empty for an index that is out of range
        self._safe_indices, self._foreseen_faults = SafeIndices(), 0
        self.own_plugin_layers = 0
        self._before_casts: dict[str, Any] = {}

    # What is known of sizes.
    extremes = shaping.extremes
    is_at_most = shaping.is_at_most
    may_be_zero = shaping.may_be_zero
    size_handle = shaping.size_handle
    as_indices = shaping.as_indices
    positions = shaping.positions

    # Moving data.
    reshape = shaping.reshape
    with_rank = shaping.with_rank
    along = shaping.along
    permute = shaping.permute
    transpose = shaping.transpose
    expand = shaping.expand
    gather = shaping.gather
    take = shaping.take
    scatter = shaping.scatter
    narrow = views.narrow
    concat = views.concat

    # Element by element, with torch's promotion and broadcasting.
    cast = arithmetic.cast
    rounded = arithmetic.rounded
    as_number = arithmetic.as_number
    promote = arithmetic.promote
    elementwise = arithmetic.elementwise
    unary = arithmetic.unary
    magnitude = arithmetic.magnitude
    add = arithmetic.add
    sub = arithmetic.sub
    mul = arithmetic.mul
    div = arithmetic.div
    multiply_add = arithmetic.multiply_add
    quotient = arithmetic.quotient
    divmod = arithmetic.divmod
    maximum = arithmetic.maximum
    minimum = arithmetic.minimum
    clip = arithmetic.clip
    eq = arithmetic.eq
    ne = arithmetic.ne
    lt = arithmetic.lt
    gt = arithmetic.gt
    logical = arithmetic.logical
    all_of = arithmetic.all_of
    isnan = arithmetic.isnan
    is_beyond = arithmetic.is_beyond
    where = arithmetic.where
    watch = arithmetic.watch

    # Along axes.
    reduce_layer = arithmetic.reduce_layer
    mean = reductions.mean
    best = reductions.best
    sum = reductions.sum

    # Layers that have attributes.
    activation = operators.activation
    prelu = operators.prelu
    softmax = operators.softmax
    matmul = operators.matmul
    convolve = operators.convolve
    deconvolve = operators.deconvolve
    pool = operators.pool
    resize = operators.resize
    topk = operators.topk
    quantized = operators.quantized

    # Loops.
    fixed_point = loops.fixed_point
    scan = loops.scan

    @property
    def has_loops(self) -> bool:
        return bool(_trt.count_layers(self.network, "LOOP_OUTPUT"))

    @property
    def result_shape(self) -> Shape:
        """The shape of the op's first result in eager."""
        return self.node.outputs[0].shape

    @property
    def result_dtype(self) -> torch.dtype:
        """The dtype of the op's first result: eager's, or for floats the precision chosen for this op."""
        dtype = self.carrier(self.node.outputs[0].dtype)
        return self.node.precision if self.node.precision and dtype.is_floating_point else dtype

    def is_used(self, result: int) -> bool:
        return self.node.outputs[result] in self.used

    def note_route(self, route: str, reason: str) -> None:
        """Tells the user how the op was built."""
        self.routes.append(Route(str(self.node), str(self.node.location), route, reason))

    def meets_non_finite(self) -> bool:
        """Whether the op needs a form that is exact for NaN and infinities. Otherwise it is kept from them."""
        return self._meets(self.env.safeguards.non_finite)

    def meets_infinities(self) -> bool:
        """Likewise, for a form that is cheaper with NaN alone."""
        return self._meets(self.env.safeguards.infinite)

    def _meets(self, origins: Collection[int]) -> bool:
        if self.node.origin not in origins:
            self.env.assume_finite(self.node)
        return self.node.origin in origins

    def fail_where(self, is_faulty: Tensor, reason: str = "") -> None:
        """Has each call fail if any element is true. The call then waits for the GPU."""
        if 0 not in is_faulty.shape and (is_faulty.constant is None or is_faulty.constant.any()):
            faults = self.best("MAX", self.cast(is_faulty, torch.int32), range(is_faulty.ndim), False)
            self.index_faults.append(self.reshape(faults, [1]))
            self.fault_reasons.append(reason)

    def checked_indices(self, index: Tensor, length: Dim, counts_from_end: bool = False) -> Tensor:
        """int32 indices that are safe to use. The check waits for the GPU, so it is left out where it cannot fail."""
        if length == 0:
            raise Refused("it indexes an empty axis")
        if index.within is not None and self.is_at_most(index.within, length):
            return self.cast(index, torch.int32)
        given, earlier_faults, is_valid = index, len(self.index_faults), False
        if index.constant is not None:
            shortest = self.extremes(length)[0]
            is_valid = bool(((index.constant >= -shortest * counts_from_end) & (index.constant < shortest)).all())
            counts_from_end &= bool((index.constant < 0).any())
        if counts_from_end:
            from_end = self.elementwise("SUM", index, self.cast(length, index.dtype))  # cannot overflow where chosen
            index = self.where(self.lt(index, 0), from_end, index)
        if not is_valid:
            safe = self.clip(index, 0, length - 1)
            self.fail_where(self.ne(index, safe))
            index = safe
        if len(self.index_faults) > earlier_faults:
            self._foreseen_faults += self._foresees(given, length, counts_from_end)
        return self.as_indices(self.cast(index, torch.int32), length)

    @property
    def safe_indices(self) -> SafeIndices | None:
        """None if only the engine can tell."""
        return self._safe_indices if 0 < self._foreseen_faults == len(self.index_faults) else None

    def _foresees(self, index: Tensor, length: Dim, counts_from_end: bool) -> bool:
        if index.within is not None:
            self._safe_indices.tests.append(Size("<=", (index.within, length)))
        elif isinstance(length, int) and index.constant is None and index.handle.is_network_input:
            self._safe_indices.confine(index.handle.name, -length * counts_from_end, length - 1)
        else:
            return False
        return True

    def plugin(
        self,
        settings: Settings,
        x: Tensor,
        sizes: Sequence[Dim] = (),
        others: Sequence[Tensor] = (),
        shape: Shape | None = None,
    ) -> list[Tensor]:
        """One of our plugins. `sizes` are those in its settings, which get another way in if any is dynamic.

        One that gives only floats comes with their `shape`, so that TensorRT is not asked for it.
        """
        operands = [self._before_casts.get(handle.name, handle) for handle in map(self.handle, (x, *others))]
        if any(isinstance(length, Size) for length in sizes):
            nothing = self.constant(torch.empty(0, dtype=storage_dtype(x.dtype), device="cpu"))
            operands.append(self.reshape(nothing, [0, *sizes]).handle)
        plugin = library.create(settings)
        self.arrays.append(plugin)
        layer = self.network.add_plugin_v2(operands, plugin)
        self.finish(layer, functools.partial(weak_typing.pin_own_plugin, half_results=settings.half_results))
        self.own_plugin_layers += 1
        outputs = _trt.results_of(layer)
        for place, y in enumerate(outputs[: settings.half_results]):  # quirks.MISREPORTS_HALF_FROM_PLUGINS
            outputs[place] = self.convert(y, torch.float16)
            self._before_casts[outputs[place].name] = y
        if shape is not None:
            dtypes = [torch.float16] * settings.half_results + [torch.float32]
            made = [self.with_shape(Tensor(dtype, (), y), shape) for y, dtype in zip(outputs, dtypes)]
            self.unconfirmed += made
            return made
        return [self.wrap(y, torch.int32 if y.dtype == self.trt.int32 else x.dtype) for y in outputs]
