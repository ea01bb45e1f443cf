"""Lower: from the graph to a TensorRT network."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Collection, Mapping, Sequence

import torch

from .. import _trt
from .._base.errors import Location, Problem, Refused
from .._base.trees import leaves, map_leaves
from .._ir.dtypes import PLAIN_DTYPES, carrier
from .._ir.graph import Graph, Node, Value
from .._ir.ops import ATTENTION
from .._ir.registry import Precision, find_converter, uncast_operands
from .._ir.safeguards import factors_of, is_users
from .._ir.sides import When, needed_only_when
from .._ir.signature import INDEX_OUTPUT, OVERFLOW_OUTPUT
from .._ir.sizes import Condition, Shape, Size
from .._trt import quirks
from .arithmetic import overflowing
from .carried import JUMPING, only_moves, with_promoted_operands
from .fences import is_last_try
from .layers import Tensor, may_be_equal, storage_dtype
from .net import Net

_POINTWISE = ("ELEMENTWISE", "ACTIVATION")
_WINDOWED = ("CONVOLUTION", "DECONVOLUTION", "POOLING", "ACTIVATION", "CONCATENATION")
_AROUND_QDQ = (*_POINTWISE, *_WINDOWED, "QUANTIZE", "DEQUANTIZE", "CONSTANT", "SHUFFLE", "SLICE", "IDENTITY")


class Misshapen(Refused):
    """A converter's result does not have eager's shape or dtype."""


@dataclass(frozen=True)
class Step:
    """What one node became."""

    op: Any
    location: Location
    operands: list[Value]  # those that are computed, and that take the node's precision
    uncast: list[Value]  # the other computed ones, such as a mask
    outputs: list[Value]
    layers: range
    is_rounded: bool  # in half precision, widened from that, or as the builder sees fit
    may_be_tf32: bool
    problem: Problem | None
    is_misshapen: bool
    is_exact: bool = False  # its products must not use TF32

    @property
    def origin(self) -> int:
        return self.location.origin


@dataclass
class Lowering:
    """After a node is refused it goes on with stand-ins, so that one error can list every problem."""

    net: Net
    left_to_the_builder: set[Node] = field(default_factory=set)  # a calibrator may quantise these, or Q/DQ layers do
    steps: list[Step] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    overflow_sites: list[str] = field(default_factory=list)
    index_sites: list[str] = field(default_factory=list)
    _tensors: dict[Value, Tensor] = field(default_factory=dict)
    _casts: dict[tuple[Value, torch.dtype], Tensor] = field(default_factory=dict)
    _unrounded: set[Value] = field(default_factory=set)  # narrower in eager, but so far with all of float32's digits
    _checks: list[tuple[Node, list[Tensor], int]] = field(default_factory=list)  # each one's maker, list and place

    def add_nodes(self, graph: Graph, input_names: Sequence[str], skipped: Mapping[Node, Problem]) -> None:
        on_one_side = needed_only_when(graph)
        self.add_inputs(graph, input_names)
        self.add_part(graph.nodes, skipped)
        self.excuse_checks(on_one_side)

    def into(self, net: Net) -> Lowering:
        """Goes on in another network, which has none of the tensors. Steps, problems and checks join those here."""
        for name in ("used", "routes", "magnitudes", "index_faults", "fault_reasons"):
            setattr(net, name, getattr(self.net, name))
        return replace(self, net=net, _tensors={}, _casts={})

    def add_inputs(self, graph: Graph, input_names: Sequence[str]) -> None:
        reads = Counter(value for value in graph.used_values() if value.constant is None)
        for value, name in zip(graph.inputs, input_names):
            x = self.add_input(name, value)
            if self.net.pins_precisions and x.dtype == torch.float32 and reads[value] > 1:
                # An input has no layer to pin, so one reader in half precision could round it for all the others.
                x = self.net.identity(x)
            self._tensors[value] = x
        self.net.used = set(reads)

    def add_part(self, nodes: Sequence[Node], skipped: Mapping[Node, Problem]) -> None:
        """Empties the nodes of their arguments, so that a folded weight is freed once the network has its copy."""
        made: list[tuple[str, Location, list[Tensor]]] = []
        for node in nodes:
            self.net.unconfirmed = []
            earlier = [(checks, len(checks)) for checks in (self.net.magnitudes, self.net.index_faults)]
            first_layer = self.net.network.num_layers
            refusal = None if node in skipped else self._add_node(node)
            problem = skipped.get(node)
            if refusal:
                problem = Problem(f"{node}: {refusal}.", node.location, refusal.advice, reason=str(refusal))
            self._note(node, range(first_layer, self.net.network.num_layers), problem, isinstance(refusal, Misshapen))
            if problem:
                self.problems.append(problem)
                for value in self.net.used.intersection(node.outputs):
                    self._tensors[value] = self.add_input(f"stand-in {self.net.network.num_inputs}", value)
            else:
                made.append((str(node), node.location, self.net.unconfirmed))
            self._checks += [(node, own, n) for own, first in earlier for n in range(first, len(own))]
            node.drop_arguments()
        self._confirm(made)

    def excuse_checks(self, on_one_side: Mapping[Node, When]) -> None:
        """Those of a side that is not taken must not fail the call."""
        excused = [(on_one_side[node], own, number) for node, own, number in self._checks if node in on_one_side]
        self.net.label = "checks on one side of a branch"
        is_needed = {when: self._holds(when) for when in dict.fromkeys(when for when, _, _ in excused)}
        for when, checks, number in excused:
            checks[number] = self.net.where(is_needed[when], checks[number], self.net.cast(0, checks[number].dtype))

    def _holds(self, when: When) -> Tensor:
        net, order = self.net, {value: place for place, value in enumerate(self._tensors)}
        result = net.cast(False, torch.bool)
        for answers in sorted(sorted((order.get(x, -1), truth, x) for x, truth in way) for way in when):
            tests = [(self._operand(x, None), truth) for _, truth, x in answers]
            result = net.logical("OR", result, net.all_of([x if truth else net.unary("NOT", x) for x, truth in tests]))
        return result

    def _note(self, node: Node, layers: range, problem: Problem | None, is_misshapen: bool) -> None:
        computed, exempt = [x for x in node.inputs if x.constant is None], uncast_operands(node)
        operands, uncast = [x for x in computed if x not in exempt], [x for x in computed if x in exempt]
        is_rounded = node.precision == torch.float16 or node.is_widened or node in self.left_to_the_builder
        call = node.op, node.location, operands, uncast, node.outputs
        self.steps.append(Step(*call, layers, is_rounded, node.may_be_tf32, problem, is_misshapen, node.is_exact))

    def _confirm(self, made: Sequence[tuple[str, Location, list[Tensor]]]) -> None:
        """Only the first rejection tells, since every later layer that reads its result is rejected too."""
        for call, location, tensors in made:
            try:
                for x in tensors:
                    self.net.confirm(x)
            except Refused as refusal:
                self.problems.insert(0, Problem(f"{call}: {refusal}.", location))
                return

    def add_assertions(self, conditions: Sequence[Condition]) -> None:
        """Makes the engine itself fail on shapes that break a condition."""
        self.net.label = "condition"
        for condition in conditions:
            message = f"the model relies on {condition.test} {condition.where}"
            try:
                self.net.finish(self.net.network.add_assertion(self.net.size_handle(condition.test), message))
            except Refused as refusal:
                self.problems.append(Problem(f"{refusal}, {condition.where}", Location(), refusal.advice))

    def mark_outputs(self, graph: Graph, names: Sequence[str], fed_back: Collection[str]) -> None:
        """Those that are `fed_back` are an input's next value, and so must have its type."""
        for value, name in zip(graph.outputs, names):
            self.net.label = name
            self._shield([value])
            try:
                tensor = self.tensor_of(value)
                # No fence may read a uint8 result, so all their casts would meet in the last region.
                if tensor.dtype == torch.uint8 and is_last_try(self.net.edges_between_fences) and name not in fed_back:
                    tensor = self.net.identity(self.net.cast(tensor, torch.float32))  # a layer that a fence can hold
                self.mark(tensor, name, value.dtype)
            except Refused as refusal:
                self.problems.append(Problem(f"{name} cannot be returned: {refusal}.", graph.location_of(value)))
        for name, checks in {OVERFLOW_OUTPUT: self.net.magnitudes, INDEX_OUTPUT: self.net.index_faults}.items():
            if checks:
                self.mark(self.net.concat(checks, 0), name)

    def tensor_of(self, value: Value) -> Tensor:
        """In the value's own dtype, or the one that carries it."""
        return self._operand(value, value.dtype)

    def bind(self, value: Value, tensor: Tensor) -> None:
        """For a value that none of the nodes makes."""
        self._tensors[value] = tensor

    def add_input(self, name: str, value: Value) -> Tensor:
        net, dtype = self.net, carrier(value.dtype) if _is_known(value.dtype) else torch.float32
        net.label = name
        lengths = tuple(-1 if isinstance(length, Size) else length for length in value.shape)
        handle = net.network.add_input(name, _trt.to_trt_dtype(self._boundary(dtype, value.dtype, lengths)), lengths)
        handle = handle and net.convert(handle, storage_dtype(dtype))
        return net.with_shape(Tensor(dtype, (), handle), value.shape)

    def _add_node(self, node: Node) -> Refused | None:
        net = self.net
        net.node, net.label = node, f"{node.location.submodule} {node.op}".strip()
        if node in self.left_to_the_builder:
            net.node = node = replace(node, precision=torch.float32)
            # In any other op, arithmetic may be on coordinates.
            for_a_calibrator = _POINTWISE if torch.Tag.pointwise in node.op.tags else _WINDOWED
            net.unpinned = for_a_calibrator if net.env.options.int8_route == "calibrator" else _AROUND_QDQ
        # Attention's scores are left in float32, as in eager.
        is_native = net.has_bfloat16 and node.op is not ATTENTION and not is_users(node)
        net.multiplies_in_bfloat16 = is_native and node.outputs[0].dtype == torch.bfloat16
        net.hides_nan = (
            bool(quirks.CONFUSES_NAN_WITH_NUMBERS) and not net.env.options.has_first_layers and _has_nan(node)
        )
        try:
            for index, (value, result) in enumerate(zip(node.outputs, self._convert(node))):
                if net.is_used(index):
                    if result is None:
                        raise Refused(f"its result {index} is not supported")
                    self._tensors[value] = self._as_declared(self._rounded(result, value, node), value)
        except Refused as refusal:
            return refusal
        finally:
            net.unpinned, net.least_shielded, net.hides_nan = (), math.inf, False
        for sites, checks in ((self.overflow_sites, net.magnitudes), (self.index_sites, net.index_faults)):
            sites += [node.location.with_source()] * (len(checks) - len(sites))
        return None

    def _convert(self, node: Node) -> Sequence[Tensor | None]:
        converter = find_converter(node.op)
        assert converter is not None
        if converter.precision is not Precision.EAGER and all(0 in value.shape for value in node.outputs):
            return [self.net.expand(self.net.cast(0, value.dtype), value.shape) for value in node.outputs]
        uncast, jumps = uncast_operands(node), node.op_name in JUMPING

        def operand(value: Value) -> Tensor:
            is_cast = value.dtype.is_floating_point and value not in uncast
            is_unrounded = value in self._unrounded and value.dtype in self.net.carriers  # or a cast has rounded it
            if is_unrounded and (jumps or any(y.dtype != value.dtype for y in node.outputs)):
                return self.net.once(("rounded", value), lambda: self.net.cast(self._tensors[value], value.dtype))
            return self._operand(value, node.precision if is_cast else None)

        if converter.precision is Precision.HALF or is_users(node):
            self._guard(node)
        self._shield(node.inputs)
        args, kwargs = map_leaves(Value, operand, (node.args, node.kwargs))
        results = converter.function(self.net, *with_promoted_operands(self.net, node, args), **kwargs)
        return [results] if isinstance(results, Tensor) else list(results)

    def _guard(self, node: Node) -> None:
        net = self.net
        if is_users(node) or node.outputs[0].dtype == torch.float16:  # half sums may overflow where eager's do not
            net.env.assume_finite(node)
        limit = net.env.safeguards.checked.get(node.origin)
        if limit is None or net.env.non_finite_source(node):
            return
        what = "NaN or an infinity" if math.isinf(limit) else f"NaN, an infinity or a value beyond {limit:.3g}"
        net.least_shielded = 1 if net.shields_weights and math.isfinite(limit) else math.inf  # it follows the weights
        for x in map(self._tensors.__getitem__, factors_of(node)):
            net.fail_where(
                net.is_beyond(x, limit),
                f"This input makes {what}, which the engine is not built for. Convert the model on such a sample. "
                "The value arrives",
            )

    def _shield(self, operands: Sequence[Value]) -> None:
        """For what is made of the model's constants among them. A converter's own numbers are spared where possible."""
        counts = [x.constant.numel() for x in operands if x.constant is not None and x.dtype.is_floating_point]
        self.net.least_shielded = (1 if 1 in counts else 2) if counts and self.net.shields_weights else math.inf

    def _operand(self, value: Value, dtype: torch.dtype | None) -> Tensor:
        key = value, self.net.carrier(dtype or value.dtype)
        if key not in self._casts:
            tensor = self._tensors[value] if value.constant is None else self.net.constant(value.constant)
            if value.constant is not None and value.dtype.is_floating_point:
                return self.net.cast(tensor, key[1])  # not kept, or every weight would stay in memory twice
            self._casts[key] = self.net.cast(tensor, key[1]) if _is_known(value.dtype) else tensor
        return self._casts[key]

    def _rounded(self, result: Tensor, value: Value, node: Node) -> Tensor:
        """To a dtype that has a carrier. Imitating a float is costly, so that waits for a jump or a new dtype."""
        if value.dtype not in self.net.carriers:
            return result
        is_passed_on = any(x.dtype == value.dtype and x.constant is None for x in node.inputs)
        if is_passed_on and only_moves(node) and self._unrounded.isdisjoint(node.inputs):
            return result
        is_imitated = value.dtype == torch.float16 or (value.dtype == torch.bfloat16 and not self.net.has_bfloat16)
        if is_passed_on and is_imitated:
            self._unrounded.add(value)
            return self.net.cast(result, torch.float32)
        return self.net.cast(result, value.dtype)

    def _as_declared(self, result: Tensor, value: Value) -> Tensor:
        """Holds a converter to the shape and dtype that eager gives."""
        dtype = self.net.carrier(value.dtype)
        if dtype == torch.float16 and result.dtype == torch.float32 and not self.net.unpinned:
            if quirks.SKIPS_ROUND_TRIPS_THROUGH_HALF and self.net.node.origin in self.net.env.safeguards.beyond_half:
                result = overflowing(self.net, result)
            result = self.net.cast(result, torch.float16)
        is_other_float = {value.dtype, result.dtype} == {torch.float32, torch.float16}
        if not may_be_equal(result.shape, value.shape) or (result.dtype != dtype and not is_other_float):
            made = Value(result.shape, result.dtype, value.device)
            raise Misshapen(f"its converter made {made}, where eager gives {value}")
        return self.net.with_shape(result, value.shape) if result.constant is None else result

    def mark(self, tensor: Tensor, name: str, in_eager: torch.dtype | None = None) -> None:
        net, dtype = self.net, self._boundary(tensor.dtype, in_eager, tensor.shape)
        handle = net.convert(net.handle(tensor), dtype)
        # An input cannot also be an output, and a tensor that is marked twice stays one output.
        if handle.is_network_input or handle.is_network_output or tensor.constant is not None:
            handle = net.result(net.network.add_identity(handle), dtype).handle
        handle.name = name
        _trt.mark_output(net.network, handle, _trt.to_trt_dtype(dtype))

    def _boundary(self, dtype: torch.dtype, in_eager: torch.dtype | None, shape: Shape) -> torch.dtype:
        if in_eager == torch.bfloat16 and self.net.has_bfloat16:
            return torch.bfloat16
        return storage_dtype(dtype) if dtype == torch.uint8 and 0 in shape and quirks.CANNOT_CAST_EMPTY_BYTES else dtype


def _has_nan(node: Node) -> bool:
    """Among its numbers, or at the start of a constant."""
    firsts = [x.constant[(slice(1),) * len(x.shape)] for x in node.inputs if x.constant is not None]
    return any(map(math.isnan, leaves(float, (node.args, node.kwargs)))) or any(x.isnan().any() for x in firsts)


def _is_known(dtype: torch.dtype) -> bool:
    return carrier(dtype) in PLAIN_DTYPES


def uses_half(graph: Graph) -> bool:
    values = [*graph.inputs, *graph.used_values()]
    is_rounded = any(node.precision == torch.float16 or node.is_widened for node in graph.nodes)
    return is_rounded or any(value.dtype == torch.float16 for value in values)
