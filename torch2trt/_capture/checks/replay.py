"""Runs the captured graph on real tensors, to find what a trace cannot see."""

from __future__ import annotations

import contextlib
import functools
import itertools
from typing import Any, Callable, Sequence

import torch

from ..._base.autocast import without_autocast
from ..._base.errors import Location, Problem, tensor_text
from ..._base.trees import map_leaves
from ..._ir.custom_calls import CustomCall
from ..._ir.dtypes import as_real
from ..._ir.graph import Graph, Node, Value, call_op
from ..._ir.limits import peak
from ..._ir.ops import ASSERTED, CUSTOM
from ..._ir.sizes import Lengths, evaluate
from ..isolation.indices import IndexGuard
from ..isolation.untaken import UntakenSides
from ..rehearsal.runs import Run
from ..slack import CANCELLED, TIED
from ..tracing.tracer import Tracer
from .races import has_race

Before = Callable[[Node, Any], Any]
_MARGIN = 4  # of eager's error to the replay's
_DIVERGENCE_ADVICE = (
    "Look for state kept between calls, or a test such as x.__class__ is torch.Tensor,\n"
    "which is false for a tensor while it is traced."
)
_RANGE_ADVICE = "Narrow min_shapes and max_shapes so that this line does the same thing throughout."


def difference_from_eager(
    graph: Graph, tracer: Tracer, run: Run, before: Before = lambda node, args: args
) -> Problem | None:
    """The first way in which the graph differs from one eager run."""
    undefined: set[Value] = set()  # results on which eager may differ from itself
    used = set(graph.used_values())

    def after(node: Node, args: Any, results: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if node.count_made:
            run.lengths[node.count_made] = len(results[0])
        if undefined.intersection(node.inputs) or has_race(node.op, args):
            undefined.update(node.outputs)
        predicted = [tensor_text(v.dtype, [evaluate(length, run.lengths) for length in v.shape]) for v in node.outputs]
        actual = [tensor_text(tensor.dtype, tensor.shape) for tensor in results]
        # A last result that only training needs, such as an LSTM's workspace, may be missing.
        is_complete = len(actual) <= len(predicted) and used.isdisjoint(node.outputs[len(actual) :])
        if predicted[:1] != actual[:1] or not is_complete:
            raise ValueError(f"it gives {actual}, not {predicted}.")
        if node.op is ASSERTED and run.is_sample and not args[0]:
            raise ValueError("eager does not raise there.")
        return results

    try:
        outputs = run_graph(graph, run.inputs, run.lengths, tracer.calls, after, before)
    except (RuntimeError, IndexError, ValueError) as error:
        node = vars(error)["node"]
        if node.op is ASSERTED and TIED in node.args[1]:
            return Problem(f"A comparison is tied on {run.label}.", node.location, f"{TIED}.")
        if node.op is ASSERTED and CANCELLED in node.args[1]:
            return Problem(f"A number loses its digits on {run.label}.", node.location, f"{CANCELLED}.")
        if detour := first_detour(run, tracer):
            return _divergence(run, detour)
        what = f"{node} was captured in a form that does not hold on {run.label}: {error}"
        return Problem(what, node.location, _RANGE_ADVICE)
    expected = [*run.results, *(run.inputs_after[number] for number in tracer.written_inputs)]
    if run.structure != tracer.output_structure:
        return _divergence(run, first_detour(run, tracer) or Location())
    exact = functools.lru_cache(None)(lambda: _in_float64(graph, tracer, run, before))
    for value, got, want in zip(graph.outputs, outputs, expected):
        if value not in undefined and not agree(got, want) and not _is_rounding(got, want, exact().get(value)):
            suspect = next((path.suspect for path in tracer.paths if path.suspect), None)
            return suspect or _divergence(run, first_detour(run, tracer) or graph.location_of(value))
    return None


def run_graph(
    graph: Graph,
    inputs: Sequence[torch.Tensor],
    lengths: Lengths,
    custom_calls: Sequence[CustomCall],
    after: Callable[[Node, Any, Sequence[torch.Tensor]], Sequence[torch.Tensor]] = lambda node, args, results: results,
    before: Before = lambda node, args: args,
) -> list[torch.Tensor]:
    """The graph's outputs in PyTorch. `before` may change each node's arguments, and `after` its results."""
    lengths = dict(lengths)

    def computed(node: Node, args: Any, kwargs: Any) -> Sequence[torch.Tensor]:
        return custom_calls[args[2]].run(*args[:2]) if node.op is CUSTOM else call_op(node, args, kwargs)

    sides = UntakenSides(graph, lengths)

    def call(node: Node, args: Any, kwargs: Any) -> Sequence[torch.Tensor]:
        results = sides.results(node, before(node, args), kwargs, computed, after)
        if node.count_made:
            lengths[node.count_made] = len(results[0])
        return results

    known = {value: value.constant for value in graph.constants()}
    known.update((value, tensor.contiguous()) for value, tensor in zip(graph.inputs, inputs))
    with torch.no_grad(), without_autocast():  # its casts are in the graph
        outputs = graph.run(known, call, lambda size: evaluate(size, lengths))
        sides.raise_what_matters()
    return outputs


def _in_float64(graph: Graph, tracer: Tracer, run: Run, before: Before) -> dict[Value, torch.Tensor]:
    """The graph's results with next to no rounding. There are none if an op or a user's function refuses float64."""

    def widened(node: Node, args: Any) -> Any:
        return map_leaves(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, before(node, args))

    with contextlib.suppress(Exception), IndexGuard():  # type: ignore[no-untyped-call]
        return dict(zip(graph.outputs, run_graph(graph, run.inputs, run.lengths, tracer.calls, before=widened)))
    return {}


def _is_rounding(got: torch.Tensor, want: torch.Tensor, exact: torch.Tensor | None) -> bool:
    """Whether eager is about as near the exact result as the replay is. Its kernel may fuse what the graph does not,
    and that shows where terms cancel.
    """
    if exact is None or not (got.shape == want.shape == exact.shape and got.dtype == want.dtype):
        return False
    if not want.is_floating_point():
        return False
    errors = (got.double() - exact).abs().nan_to_num(0.0, 0.0)
    # A near-tie that falls the other way moves a few values far, and must not excuse the rest.
    noise = min(peak(errors), _MARGIN * float(errors.mean()))
    return torch.allclose(want.double(), exact.double(), rtol=0, atol=_MARGIN * noise, equal_nan=True)


def _divergence(run: Run, location: Location) -> Problem:
    return Problem(f"The captured graph differs from eager on {run.label}.", location, _DIVERGENCE_ADVICE)


def first_detour(run: Run, other: Run | Tracer) -> Location | None:
    """The first line at which the two called different functions."""
    pairs = itertools.zip_longest(run.steps, other.steps)
    return next(((own or others)[1] for own, others in pairs if own != others), None)


def agree(got: torch.Tensor, want: torch.Tensor, is_coarse: bool = False) -> bool:
    """The same kernels made both, but memory layout may change their order of summation."""
    if got.shape != want.shape or got.dtype != want.dtype:
        return False
    got, want = as_real(got), as_real(want)
    if not want.is_floating_point():
        # Near-ties may fall the other way.
        return int((got != want).sum()) <= want.numel() // (50 if is_coarse else 1000)
    slack = 1e-4 if want.element_size() > 2 and not is_coarse else 1e-2
    finite = want[want.isfinite()]
    scale = float(finite.abs().max()) if finite.numel() else 0.0
    wide = torch.promote_types(want.dtype, torch.float32)
    return torch.allclose(got.to(wide), want.to(wide), rtol=0, atol=slack * scale, equal_nan=True)
