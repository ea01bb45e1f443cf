"""Rewrite: from the captured graph to one that is ready to lower, by the passes in `PASSES`."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field, replace
from typing import Callable, Collection, Sequence

from .._base.errors import Location, Problem
from .._capture import Capture
from .._ir.environment import Environment
from .._ir.graph import Graph, Node, Value
from .._ir.quantization import Ranges
from .._ir.registry import Precision, find_rewrite, precision_of
from .._trt import quirks
from .complex_pairs import as_pairs
from .decompose import decomposed
from .fold import folded
from .int8.balance import balanced
from .int8.clips import without_clips
from .int8.fake import with_norms_beside_convolutions, with_own_steps
from .int8.marks import with_marks
from .int8.weights import with_int8_weights
from .padded import Trims, padded
from .precision import needing_all_of_float32, with_precisions
from .scaling import scaled
from .users_ops import around_users_ops


@dataclass(frozen=True)
class Rewriting:
    """A graph on its way through the passes, and what they go by. Each pass makes a new one."""

    graph: Graph  # once it is padded, its last output holds the lengths of the others, if any depends on values
    captured: Capture
    env: Environment = field(default_factory=Environment)
    in_half: bool = False
    kept: Collection[str] = ()  # the submodules that stay in float32
    to_widen: Collection[Location] = ()  # the products that must add in float32
    ranges: Ranges = field(default_factory=Ranges)  # for Q/DQ layers
    kept_values: Collection[Value] = ()
    exact: Collection[int] = ()  # the origins of what is float64 or complex in eager
    trims: Trims = ()
    problems: Sequence[Problem] = ()

    def is_kept(self, node: Node) -> bool:
        """A fused node has the location of one of its parts, and the results of the last."""
        return node.location.submodule in self.kept or any(y in self.kept_values for y in node.outputs)

    def is_beyond_int8(self, node: Node) -> bool:
        guarded = self.exact, self.env.safeguards.non_finite, self.env.safeguards.beyond_half
        return self.is_kept(node) or any(node.origin in origins for origins in guarded)


Pass = Callable[[Rewriting], Rewriting]


def _fold_constants(r: Rewriting) -> Rewriting:
    return replace(r, graph=folded(r.graph))


def _split_complex(r: Rewriting) -> Rewriting:
    graph, problems = as_pairs(r.graph, r.captured.symbols)
    return replace(r, graph=graph, problems=problems, exact=needing_all_of_float32(r.graph))


def _decompose(r: Rewriting) -> Rewriting:
    return replace(r, graph=decomposed(r.graph, r.captured.symbols))


def _pad_counts(r: Rewriting) -> Rewriting:
    if not r.captured.symbols.counts:
        return replace(r, trims=[[] for _ in r.graph.outputs])
    fits = not r.env.options.has_first_layers
    graph, trims, problems = padded(r.graph, r.captured.symbols, r.captured.count_conditions, fits)
    return _fold_constants(_decompose(replace(r, graph=graph, trims=trims, problems=[*r.problems, *problems])))


def _note_kept_values(r: Rewriting) -> Rewriting:
    return replace(r, kept_values={y for node in r.graph.nodes if r.is_kept(node) for y in node.outputs})


def _of_converters(name: str) -> Pass:
    """A pass that knows particular ops, and so is in `converters/rewrites/`."""
    return lambda r: replace(r, graph=around_users_ops(find_rewrite(name), r.graph, r.env))


def _scale(r: Rewriting) -> Rewriting:
    if not r.env.safeguards.scales:
        return r
    graph = scaled(r.graph, r.env.safeguards.scales)
    restoring = {node.origin for node in graph.nodes} - {node.origin for node in r.graph.nodes}
    return replace(r, graph=graph, exact={*r.exact, *restoring})


def _choose_precisions(r: Rewriting) -> Rewriting:
    beyond_half, is_first = r.env.safeguards.beyond_half, r.env.options.has_first_layers
    return replace(r, graph=with_precisions(r.graph, r.in_half, r.is_kept, r.to_widen, beyond_half, r.exact, is_first))


def _mark_for_int8(r: Rewriting) -> Rewriting:
    graph, ranges = balanced(r.graph, r.ranges, r.is_beyond_int8)
    return replace(r, graph=with_marks(graph, ranges, r.is_beyond_int8), ranges=ranges)


def _join_trained_norms(r: Rewriting) -> Rewriting:
    return replace(r, graph=around_users_ops(with_norms_beside_convolutions, r.graph, r.env))


def _mark_fake_quantization(r: Rewriting) -> Rewriting:
    return replace(r, graph=around_users_ops(with_own_steps, r.graph, r.env))


def _unclip(r: Rewriting) -> Rewriting:
    return replace(r, graph=without_clips(r.graph)) if quirks.CLIPS_LEVELS_BESIDE_QDQ else r


def _round_weights(r: Rewriting) -> Rewriting:
    return replace(r, graph=with_int8_weights(r.graph, r.ranges, r.is_beyond_int8))


def _with_layers(r: Rewriting) -> tuple[Rewriting, bool]:
    """Also whether a product in half is left to TensorRT."""
    r = _round_weights(_choose_precisions(r))
    products = {node.op for node in r.graph.nodes if precision_of(node.op) is Precision.HALF}
    r = _of_converters("use_own_layers")(r)
    return r, any(node.op in products and node.is_half for node in r.graph.nodes)


def _choose_precisions_and_layers(r: Rewriting) -> Rewriting:
    """Our kernels add in float32. If they take every product, the many runs that fill `to_widen` are spared."""
    unwidened, has_half_sums = _with_layers(replace(r, to_widen=()))
    if not has_half_sums or not r.to_widen:
        return unwidened
    del unwidened  # with its copies of the weights
    return _with_layers(r)[0]


class For(enum.Flag):
    """Which of the three functions below runs a pass."""

    ENGINE = enum.auto()  # rewrite
    CHECK = enum.auto()  # simplified
    TORCH = enum.auto()  # as_computed
    ALL = ENGINE | CHECK | TORCH


PASSES: list[tuple[Pass, For]] = [
    (_fold_constants, For.ALL),
    (_of_converters("round_thresholds_aside"), For.ALL),  # while a search is one node
    (_split_complex, For.ALL),
    (_decompose, For.ALL),
    (_fold_constants, For.ALL),
    (_of_converters("give_nms_to_the_plugin"), For.ENGINE),
    (_pad_counts, For.ENGINE | For.CHECK),
    (_join_trained_norms, For.ENGINE | For.TORCH),
    (_mark_fake_quantization, For.ENGINE),
    (_note_kept_values, For.ENGINE | For.TORCH),
    (_of_converters("fold_batch_norms"), For.ENGINE | For.TORCH),
    (_mark_for_int8, For.ENGINE | For.TORCH),
    (_scale, For.ENGINE),
    (_unclip, For.ENGINE),
    (_of_converters("spare_resizes"), For.ENGINE),  # it may bring a resize up to an argmax
    (_of_converters("fuse_resize_with_argmax"), For.ENGINE),
    (_of_converters("undilate_depthwise_convolutions"), For.ENGINE),
    (_of_converters("unspread_attention_masks"), For.ENGINE),
    (_choose_precisions, For.TORCH),
    (_choose_precisions_and_layers, For.ENGINE),
]


def rewrite(
    captured: Capture,
    env: Environment,
    in_half: bool,
    kept: Collection[str] = (),
    to_widen: Collection[Location] = (),
    ranges: Ranges | None = None,
) -> Rewriting:
    return _run(For.ENGINE, Rewriting(captured.graph, captured, env, in_half, kept, to_widen, ranges or Ranges()))


def simplified(captured: Capture) -> Rewriting:
    """The part that needs no TensorRT."""
    return _run(For.CHECK, Rewriting(captured.graph, captured))


def as_computed(captured: Capture, in_half: bool, kept: Collection[str], ranges: Ranges | None = None) -> Graph:
    """A graph that PyTorch can run, whose values are those that the engine computes, in the same precisions."""
    start = Rewriting(captured.graph, captured, in_half=in_half, kept=kept, ranges=ranges or Ranges())
    return _run(For.TORCH, start).graph


def _run(purpose: For, rewriting: Rewriting) -> Rewriting:
    for run, purposes in PASSES:
        if purpose in purposes:
            rewriting = run(rewriting)
    return rewriting
