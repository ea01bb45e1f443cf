"""Runs eager with noise where an engine of a given precision rounds."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any, Collection

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from .._schemas import acceptable, by_name
from .._trees import leaves, replace_leaves
from .decisions import Decisions, is_step, made_by, may_reorder_ties, name_of, storage_of
from .findings import FINE_NOISE

# Two or three times one rounding. Half's is a share of each value, and INT8's of its tensor's largest.
HALF_NOISE, INT8_STEP = 2.0**-11, 2.0**-7
_WEIGHTED = re.compile(r"conv|^(add)?m[mv]$")
_PRODUCTS = re.compile(r"conv|mm$|mv$|^dot$|attention|rnn|lstm|gru|trilinear")
# These only move or pick values. Noise here would break equalities that hold in any precision, as in x == x.max().
_EXACT = re.compile(
    r"^(clone|copy|cat|stack|flip|roll|repeat|gather|index|index_select|index_put|take|where|masked_fill|masked_select"
    r"|fill|scatter|embedding|a?max|a?min|maximum|minimum|topk|sort|relu|abs|neg|clamp.*|hardtanh|tri[ul]|pixel_.*)$"
    r"|_pad|max_(un)?pool|nearest|empty|full"
)


@dataclass(frozen=True)
class Rounding:
    precision: str  # "float32", "tf32", "half" or "int8"
    is_everywhere: bool = False  # and not only in products and what follows them

    @property
    def least(self) -> float:
        """The share of a result's magnitude that passes with no measuring."""
        return 1e-4 if self.precision == "float32" else 4 * HALF_NOISE


class Noisy(TorchDispatchMode):
    """With `held`, each choice is that run's, so results move smoothly. Without, ties are broken at random too."""

    def __init__(
        self, rounding: Rounding, seed: int, gain: float, held: Decisions | None = None, watched: Collection[int] = ()
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.scores: dict[int, torch.Tensor] = {}  # what the watched steps ranked
        self._rounding, self._seed, self._gain, self._held, self._watched = rounding, seed, gain, held, watched
        self._generators: dict[torch.device, torch.Generator] = {}
        self._coarse: set[int] = set()
        self._step = -1

    def given(self, x: torch.Tensor) -> torch.Tensor:
        return self._rounded(x, HALF_NOISE) if self._rounding.is_everywhere and x.is_floating_point() else x

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(op)
        if not is_step(op):
            return op(*args, **kwargs)
        self._step += 1
        if self._held and self._held.ops[self._step : self._step + 1] != [op]:
            raise RuntimeError("The model takes another path.")
        if self._step in self._watched:
            self.scores[self._step] = args[0].clone()
        is_product = self._rounding.precision != "float32" and bool(_PRODUCTS.search(name))
        is_coarse = is_product or self._follows_a_product(args)
        if is_product and not op._schema.is_mutable:
            is_quantised = self._rounding.precision == "int8" and _WEIGHTED.search(name)
            roles = [parameter.name if is_quantised else "" for parameter in op._schema.arguments]
            args = (*map(self._operand, args[:3], roles), *args[3:])
        elif is_coarse and "batch_norm" in name and not op._schema.is_mutable:  # it is folded into rounded weights
            args = (args[0], *map(self._operand, args[1:]))
        given = by_name(op, args, kwargs)
        if not self._held and may_reorder_ties(op, given) and args[0].ndim and not op._schema.is_mutable:
            return self._with_ties_shuffled(op, given)
        result = op(*acceptable(op, args), **kwargs)
        for place, y in enumerate(made_by(op, args, kwargs, result)):
            (self._coarse.add if is_coarse else self._coarse.discard)(storage_of(y))
            if self._held and (choice := self._held.choices.get((self._step, place))) is not None:
                if choice.shape == y.shape:
                    y.copy_(choice)
                else:  # its length depends on values
                    result = replace_leaves(
                        torch.Tensor, [choice.clone() if x is y else x for x in leaves(torch.Tensor, result)], result
                    )
            elif y.is_floating_point() and not _EXACT.search(name) and not _is_move(name, args, y):
                amount = HALF_NOISE if is_coarse or y.element_size() == 2 else FINE_NOISE
                y.copy_(self._rounded(y, amount * _growth(given) if is_product else amount))
        if self._held and name in ("topk", "sort"):  # each value stays with its index
            result[0].copy_(args[0].gather(given.get("dim", -1), result[1]))
        return result

    def _follows_a_product(self, args: Any) -> bool:
        """As in `fp16_mode`, what meets a float32 tensor such as a grid is float32."""
        floats = [x for x in leaves(torch.Tensor, args) if x.is_floating_point()]
        computed = [x for x in floats if x.ndim > 1 and not isinstance(x, torch.nn.Parameter)] or floats[:1]
        return self._rounding.is_everywhere or (bool(computed) and self._coarse.issuperset(map(storage_of, computed)))

    def _operand(self, x: Any, quantised_as: str = "") -> Any:
        """`quantised_as` is the parameter's name, in a product with weights."""
        if not isinstance(x, torch.Tensor) or not x.is_floating_point() or not x.numel():
            return x
        moved = self._rounded(x, HALF_NOISE)
        if quantised_as and x.ndim > 1:
            sizes = x.abs().nan_to_num(0.0, 0.0)
            largest = sizes.amax(tuple(range(1, x.ndim)), keepdim=True) if quantised_as == "weight" else sizes.max()
            deviation = INT8_STEP * largest * (x != 0)
            if quantised_as not in ("weight", "mat2"):  # calibration may clip the largest activations
                deviation = deviation + (sizes - largest / 2).clamp(min=0) / 4
            moved = moved + self._noise(x) * deviation
        return torch.empty_like(x).copy_(moved)

    def _rounded(self, x: torch.Tensor, amount: float) -> torch.Tensor:
        with _disable_current_modes():  # for speed
            wide = x.float() if x.element_size() == 2 else x
            moved = self._noise(x).mul_(amount).add_(1) * wide
            return torch.where(wide == wide.round(), x, moved.to(x.dtype))  # whole numbers are counts and masks

    def _noise(self, x: torch.Tensor) -> torch.Tensor:
        """Uniform, with the gain as its deviation."""
        uniform = torch.rand(x.shape, generator=self._generator(x.device), device=x.device, dtype=torch.float32)
        return uniform.sub_(0.5).mul_(self._gain * 12**0.5)

    def _generator(self, device: torch.device) -> torch.Generator:
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        return self._generators[device]

    def _with_ties_shuffled(self, op: Any, given: dict[str, Any]) -> Any:
        x, axis = given.pop("self"), given.get("dim", -1)
        order = torch.randperm(x.shape[axis], generator=self._generator(x.device), device=x.device)
        given.pop("sorted", None)  # an engine always sorts
        result = op(x.index_select(axis, order), **given)
        indices = leaves(torch.Tensor, result)[-1]
        indices.copy_(order[indices])
        return result


def _growth(given: dict[str, Any]) -> float:
    """TensorRT 8's kernels may also add in half precision, so a long sum rounds many times."""
    weight, right = given.get("weight"), given.get("mat2")
    terms = weight[0].numel() if isinstance(weight, torch.Tensor) else 1 if right is None else right.shape[-2]
    return max(math.sqrt(terms) / 16, 1.0)


def _is_move(name: str, args: Any, y: torch.Tensor) -> bool:
    return name == "to_copy" and y.element_size() >= args[0].element_size()
