"""Runs eager with noise where an engine of a given precision rounds."""

from __future__ import annotations

import re
from typing import Any, Collection, Iterable

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from .._base.trees import leaves, replace_leaves
from .._ir.schemas import acceptable, by_name, name_of
from .decisions import ORDER_STATISTICS, Decisions, is_inexact, is_step, made_by, may_reorder_ties, storage_of
from .races import draw_winners, races
from .rounding import BFLOAT16_NOISE, FINE_NOISE, HALF_NOISE, INT8_STEP, Rounding, rounded_to_half, seeded, uncounted

_WEIGHTED = re.compile(r"conv|^(add)?m[mv]$")
_PRODUCTS = re.compile(r"conv|mm$|mv$|^dot$|attention|rnn|lstm|gru|trilinear")
# Terms may cancel inside these, so the error follows the operands and not the result.
_SUMS = re.compile(r"sum|mean|norm|^var|^std|softmax|avg_pool|lerp|^addc|cross|dist|linalg_(inv|solve|det|slogdet)")
# A value's error follows its neighbours, through a rounded coordinate or a transformed tile.
_SPREADING = re.compile(r"^convolution|upsample_(?!nearest)|grid_sampler")
# Approximations have an absolute error, also where the result is 0 or has saturated.
_APPROXIMATED = re.compile(
    r"sigmoid|tanh|erfc?|softplus|[cs]?elu|expm1|log(1p|2|10)?|log_sigmoid.*|log_softmax|sinh?|cos"
)
_GATED = re.compile(r"gelu|silu|mish")
# These only move or pick values. Noise here would break equalities that hold in any precision, as in x == x.max().
_EXACT = re.compile(
    r"^(clone|copy|cat|stack|flip|roll|repeat|gather|index|index_select|index_put|take|where|masked_fill|masked_select"
    r"|fill|scatter|embedding|a?max|a?min|maximum|minimum|topk|sort|relu|abs|neg|clamp.*|hardtanh|tri[ul]|pixel_.*)$"
    r"|_pad|finite_part|max_(un)?pool|^roi_pool|median|kthvalue|cumm(ax|in)|nearest|empty|full"
)


class Noisy(TorchDispatchMode):
    """With `held`, each choice is that run's, so results move smoothly. Without, ties are broken at random too.

    A gain of 0 rounds to half in earnest, which makes ties. Then the first of them wins, or the last for an odd seed.
    """

    def __init__(
        self,
        rounding: Rounding,
        seed: int,
        gain: float,
        learned: Iterable[torch.Tensor] = (),
        held: Decisions | None = None,
        watched: Collection[int] = (),
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.scores: dict[int, torch.Tensor] = {}  # what the watched steps ranked
        self.flips: dict[int, float] = {}  # the share of their indices that would have changed
        self._rounding, self._seed, self._gain, self._held, self._watched = rounding, seed, gain, held, watched
        self._fine = FINE_NOISE * rounding.lenience
        self._generator = seeded(seed)
        self._coarse: set[int] = set()
        self._learned = set(map(storage_of, learned))
        self._step = -1

    def given(self, x: torch.Tensor) -> torch.Tensor:
        is_rounded = self._rounding.is_everywhere and x.is_floating_point()
        return self._rounded(x, HALF_NOISE) if is_rounded else x

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(op)
        if not is_step(op):
            return op(*args, **kwargs)
        self._step += 1
        if self._held and self._held.ops[self._step : self._step + 1] != [op]:
            raise RuntimeError("The model takes another path.")
        if self._step in self._watched:
            self.scores[self._step] = args[0].clone()
        floats = [x for x in leaves(torch.Tensor, args) if x.is_floating_point()]
        computed = [x for x in floats if not isinstance(x, torch.nn.Parameter) and storage_of(x) not in self._learned]
        is_product = self._rounding.precision != "float32" and bool(_PRODUCTS.search(name))
        is_coarse = is_product or self._follows_a_product(computed)
        given = by_name(op, args, kwargs)
        growth = self._rounding.growth(_terms(given)) if is_product else 1.0
        if not op._schema.is_mutable:
            args = self._operands(op, args, is_product, is_coarse, growth)
            if not self._held and may_reorder_ties(op, given) and args[0].ndim:
                return self._with_ties_reordered(op, given)
        result = op(*acceptable(op, args), **kwargs)
        if not self._held and races(op, args):
            draw_winners(op, args, result, self._generator(result.device))
        for place, y in enumerate(made_by(op, args, kwargs, result)):
            (self._coarse.add if is_coarse else self._coarse.discard)(storage_of(y))
            (self._learned.add if floats and not computed else self._learned.discard)(storage_of(y))
            if self._held and (choice := self._held.choices.get((self._step, place))) is not None:
                if choice.shape == y.shape:
                    if self._step in self._watched and y.numel():
                        self.flips[self._step] = float((y != choice).float().mean())
                    y.copy_(choice)
                else:  # its length depends on values
                    result = replace_leaves(
                        torch.Tensor, [choice.clone() if x is y else x for x in leaves(torch.Tensor, result)], result
                    )
            elif is_inexact(y) and y.numel() and not _EXACT.search(name) and not _is_move(name, args, y):
                y = torch.view_as_real(y.conj() if y.is_conj() else y) if y.is_complex() else y
                amount = HALF_NOISE if is_coarse or y.element_size() == 2 else self._fine
                deviation = _absolute_error(name, args, y, amount)
                y.copy_(self._rounded(y, amount * growth, may_count=deviation is None))
                if deviation is not None:
                    y.add_(self._noise(y).mul_(deviation))
        if self._held and name in ("topk", "sort"):  # each value stays with its index
            result[0].copy_(args[0].gather(given.get("dim", -1), result[1]))
        return result

    def _follows_a_product(self, computed: list[torch.Tensor]) -> bool:
        """As in `fp16_mode`, what meets a float32 tensor such as a grid is float32."""
        computed = [x for x in computed if x.ndim > 1] or computed[:1]
        return self._rounding.is_everywhere or (bool(computed) and self._coarse.issuperset(map(storage_of, computed)))

    def _operands(self, op: Any, args: Any, is_product: bool, is_coarse: bool, growth: float) -> Any:
        name = name_of(op)
        if is_product:
            is_quantised = self._rounding.precision == "int8" and _WEIGHTED.search(name)
            roles = [parameter.name if is_quantised else "" for parameter in op._schema.arguments]
            amounts = [HALF_NOISE] * 3
            amounts["add" in name] *= growth  # of the first factor, which stands for the partial sums
            return (*map(self._operand, args[:3], amounts, roles), *args[3:])
        if is_coarse and "batch_norm" in name:  # it is folded into rounded weights
            return (args[0], *(self._operand(x, HALF_NOISE) for x in args[1:]))
        if _PRODUCTS.search(name) or _SUMS.search(name):
            return (*(self._operand(x, self._fine) for x in args[:3]), *args[3:])
        return args

    def _operand(self, x: Any, amount: float, quantised_as: str = "") -> Any:
        """`quantised_as` is the parameter's name, in a product with weights."""
        if not isinstance(x, torch.Tensor) or not x.is_floating_point() or not x.numel():
            return x
        moved = self._rounded(x, amount)
        if quantised_as and x.ndim > 1:
            sizes = x.abs().nan_to_num(0.0, 0.0)
            largest = sizes.amax(tuple(range(1, x.ndim)), keepdim=True) if quantised_as == "weight" else sizes.max()
            deviation = INT8_STEP * largest * (x != 0)
            if quantised_as not in ("weight", "mat2"):  # calibration may clip the largest activations
                deviation = deviation + (sizes - largest / 2).clamp(min=0) / 4
            moved = moved + self._noise(x) * deviation
        return torch.empty_like(x).copy_(moved)

    def _rounded(self, x: torch.Tensor, amount: float, may_count: bool = True) -> torch.Tensor:
        """Whole numbers that the type can count up to are counts and masks, and stay. Nothing overflows."""
        with _disable_current_modes():  # for speed
            wide, is_half = x.float() if x.element_size() == 2 else x, amount >= HALF_NOISE
            if is_half and not self._gain:
                return rounded_to_half(x)
            counter = torch.float16 if is_half else torch.float32
            if x.dtype == torch.bfloat16:
                amount, counter = max(amount, BFLOAT16_NOISE), x.dtype
            moved = (self._noise(x).mul_(amount).add_(1) * wide).to(x.dtype)
            stays, most = moved.isinf(), uncounted(counter) - 1
            return torch.where(stays | (wide == wide.round().clamp_(-most, most)) if may_count else stays, x, moved)

    def _noise(self, x: torch.Tensor) -> torch.Tensor:
        """Uniform, with the gain as its deviation."""
        uniform = torch.rand(x.shape, generator=self._generator(x.device), device=x.device, dtype=torch.float32)
        return uniform.sub_(0.5).mul_(self._gain * 12**0.5)

    def _with_ties_reordered(self, op: Any, given: dict[str, Any]) -> Any:
        x, axis = given.get("self", given.get("scores")), given.get("dim", -1)
        assert x is not None
        if self._gain:
            order = torch.randperm(x.shape[axis], generator=self._generator(x.device), device=x.device)
        else:
            order = torch.arange(x.shape[axis], device=x.device).flip([0] * (self._seed % 2))
        if name_of(op) == "nms":
            return order[op(given["dets"][order], x[order], given["iou_threshold"])]
        if name_of(op) in ORDER_STATISTICS:
            values, indices = op(x.index_select(axis, order), *list(given.values())[1:])
            return values, order[indices]
        descending = given.get("largest", True) if name_of(op) == "topk" else given.get("descending", False)
        ranked = torch.ops.aten.sort.stable(x.index_select(axis, order), stable=True, dim=axis, descending=descending)
        values, indices = (y.narrow(axis, 0, given.get("k", len(order))).contiguous() for y in ranked)
        (self._coarse.add if storage_of(x) in self._coarse else self._coarse.discard)(storage_of(values))
        self._learned.discard(storage_of(values))
        return order[indices] if name_of(op) == "argsort" else (values, order[indices])


def _terms(given: dict[str, Any]) -> int:
    weight, right = given.get("weight"), given.get("mat2")
    return weight.shape[1:].numel() if isinstance(weight, torch.Tensor) else 1 if right is None else right.shape[-2]


def _absolute_error(name: str, args: Any, y: torch.Tensor, amount: float) -> torch.Tensor | float | None:
    """The deviation of the part of an op's error that does not shrink with its result."""
    if _APPROXIMATED.fullmatch(name):
        return amount / 4
    if name.startswith("fft_"):  # every term has a share of the largest one's error
        return y.abs().nan_to_num(0.0, 0.0).max() * (amount / 16)
    if _GATED.fullmatch(name):
        return torch.abs(args[0]).nan_to_num(0.0, 0.0) * (amount / 4)
    if _SPREADING.search(name) and y.ndim > 2:
        coordinate = 0.0 if name == "convolution" else torch.finfo(torch.float32).eps * max(args[0].shape[2:])
        return y.abs().nan_to_num(0.0, 0.0).amax(tuple(range(2, y.ndim)), keepdim=True) * (amount / 4 + coordinate)
    return None


def _is_move(name: str, args: Any, y: torch.Tensor) -> bool:
    return name == "to_copy" and y.element_size() >= args[0].element_size()
