"""Measures how far rounding can move a model's results, by running its graph with noise after each op."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch

from .._capture import Capture
from .._capture.races import has_race, has_tie
from .._capture.rehearsal import Run
from .._capture.replay import run_graph
from .._graph import Node, Value

# Each draw is added and subtracted, so that a near-tie falls both ways.
_DRAWS = [(seed, sign) for seed in range(2) for sign in (1, -1)]


class Perturbed:
    """The graph's outputs under several draws of noise, which is relative and has the deviation `amount`."""

    def __init__(self, captured: Capture, run: Run, amount: float) -> None:
        self._captured, self._run, self._amount = captured, run, amount
        self._undefined: set[Value] = set()
        self._ranges: dict[Value, tuple[int, int]] = {}
        self._outputs(self._note, lambda x: x)
        self._draws: list[list[torch.Tensor]] = []
        try:
            self._draws = [self._with_noise(*draw) for draw in _DRAWS]
        except (RuntimeError, IndexError):  # the model is at the edge of failing, as when a mask keeps one row
            self._undefined.update(captured.graph.outputs)

    def of_output(self, number: int) -> list[torch.Tensor] | None:
        """None if eager has no one answer, or NaN took part, which some layers are known to treat differently."""
        is_undefined = self._captured.graph.outputs[number] in self._undefined
        return None if is_undefined else [draw[number] for draw in self._draws]

    def _note(self, node: Node, args: Any, results: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        is_open = has_race(node.op, args) or has_tie(node.op, args, node.kwargs)
        if is_open or any(y.isnan().any() for y in results):
            self._undefined.update(node.outputs)
        if node.op is torch.ops.aten._to_copy.default and _truncates(args[0], results[0]):
            self._ranges[node.outputs[0]] = int(results[0].min()), int(results[0].max())
        return results

    def _with_noise(self, seed: int, sign: int) -> list[torch.Tensor]:
        generators: dict[torch.device, torch.Generator] = {}

        def noisy(x: torch.Tensor) -> torch.Tensor:
            if not x.is_floating_point():
                return x
            if x.device not in generators:
                generators[x.device] = torch.Generator(x.device).manual_seed(seed)
            noise = torch.randn(x.shape, generator=generators[x.device], device=x.device)
            moved = (x * noise.mul_(sign * self._amount).add_(1)).to(x.dtype)
            return torch.where(x == x.float().round(), x, moved)  # whole numbers are counts and indices

        def after(node: Node, args: Any, results: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
            if node.outputs and node.outputs[0] in self._ranges:
                # These may be indices, and one that is out of range would end the process's use of the GPU.
                safe = results[0].clamp(*self._ranges[node.outputs[0]])
                if not torch.equal(safe, results[0]):
                    self._undefined.update(node.outputs)
                return [safe]
            return [noisy(y) for y in results]

        return self._outputs(after, noisy)

    def _outputs(
        self, after: Callable[..., Sequence[torch.Tensor]], given: Callable[[torch.Tensor], torch.Tensor]
    ) -> list[torch.Tensor]:
        def tainted(node: Node, args: Any, results: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
            if self._undefined.intersection(node.inputs):
                self._undefined.update(node.outputs)
            return after(node, args, results)

        inputs = [given(x) for x in self._run.inputs]
        return run_graph(self._captured.graph, inputs, self._run.lengths, self._captured.custom_calls, tainted)


def _truncates(x: torch.Tensor, y: torch.Tensor) -> bool:
    return x.is_floating_point() and not y.is_floating_point() and y.dtype != torch.bool and y.numel() > 0
