"""What each op does to the real and imaginary parts. A rule takes the op's own parameters."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Callable, Sequence

import torch

from ..._base.errors import Refused
from ..._base.trees import map_leaves
from ..._ir.dtypes import PARTS
from ..._ir.fourier_ops import FFT, FFT_OF_PARTS, TO_REAL
from ..._ir.graph import Node
from ..._ir.schemas import by_name
from .pair import Pair

aten = torch.ops.aten
Rule = Callable[..., Any]

# These move, make or add up values, so they treat each part by itself.
_PART_BY_PART = frozenset(
    "view _unsafe_view permute t transpose squeeze unsqueeze expand slice select split split_with_sizes unbind flip "  # noqa: SIM905
    "repeat unfold diagonal diagonal_copy as_strided gather index _unsafe_index index_select embedding take clone "
    "alias detach _to_copy copy cat stack tril triu where masked_fill masked_scatter slice_scatter select_scatter "
    "diagonal_scatter index_put _unsafe_index_put index_add index_copy index_fill scatter scatter_add constant_pad_nd "
    "reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d im2col "
    "col2im neg _neg_view sum mean cumsum fill full full_like new_full scalar_tensor zero zeros zeros_like new_zeros "
    "chosen pixel_shuffle pixel_unshuffle empty empty_like new_empty ones ones_like new_ones arange".split()
)
_DATA = ("self", "input", "weight", "tensors", "other", "src", "source", "values", "value", "fill_value", "s", "a", "b")
_LARGEST_MULTIPLIED_OUT = 64
_NORMS = ("backward", "ortho", "forward")  # of a forward transform, by ATen's number for what it divides by


def find_rule(node: Node) -> Rule | None:
    name, dtype = node.op_name, node.outputs[0].dtype
    if name in _PART_BY_PART and node.op is not aten.view.dtype:
        return partial(_part_by_part, node.op, dtype)
    if name in _ARITHMETIC:
        return partial(_promoted, _ARITHMETIC[name], dtype)
    return _fft if node.op is FFT else _OTHERS.get(name)


def _part_by_part(op: Any, result_dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
    given = by_name(op, args, kwargs)
    if given.get("reduce") or isinstance(given.get("alpha"), complex):
        raise Refused("it has no converter for complex numbers in this form")

    def call(side: str) -> Any:
        def part(x: Any) -> Any:
            own = getattr(Pair.of(x), side)
            return torch.zeros_like(x) if isinstance(x, torch.Tensor) and own is not x else own

        def argument(name: str, x: Any) -> Any:
            if name in _DATA:
                return list(map(part, x)) if isinstance(x, (list, tuple)) else part(x)
            return PARTS.get(x, x) if isinstance(x, torch.dtype) else x

        values = [argument(*item) for item in given.items()]
        return op(*values[: len(args)], **dict(zip(kwargs, values[len(args) :])))

    real, name = call("real"), op.overloadpacket.__name__
    if not result_dtype.is_complex:
        return real | call("imag") if result_dtype == torch.bool and name in ("_to_copy", "copy") else real
    if "ones" in name or name == "arange":
        return Pair(real)
    return list(map(Pair, real, call("imag"))) if isinstance(real, (list, tuple)) else Pair(real, call("imag"))


def _promoted(rule: Rule, result_dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
    """Every tensor comes as a `Pair`, in the result's precision."""

    def promoted(x: Any) -> Pair:
        return Pair.of(x).each(lambda part: part.to(PARTS.get(result_dtype, part.dtype))).finite()

    operands = map_leaves((Pair, torch.Tensor), promoted, args)
    result = rule(*operands, **kwargs)
    is_exact = rule is _ARITHMETIC["div"] and Pair.of(operands[1]).is_real  # also by 0, as for a silent spectrum
    return result if is_exact else result.finite()


def _power(z: Any, exponent: Any) -> Pair:
    if isinstance(z, (int, float)) and z > 0:
        return _exp(exponent.scaled(math.log(z)))
    if not (isinstance(z, Pair) and Pair.of(exponent).is_real):
        raise Refused("a complex exponent needs a positive number as its base")
    power = Pair.of(exponent).real
    if isinstance(power, (int, float)) and power in range(1, _LARGEST_MULTIPLIED_OUT + 1):
        return z ** int(power)
    return Pair.polar(z.abs() ** power, z.angle() * power)


def _exp(z: Pair) -> Pair:
    return Pair.polar(z.real.exp(), z.imag)


def _direction(z: Pair) -> Pair:
    size = z.abs()
    return z / Pair(torch.where(size == 0, 1.0, size))


def _added_product(product: Rule, bias: Pair, a: Pair, b: Pair, beta: Any = 1, alpha: Any = 1) -> Pair:
    total = a.times(b, product).scaled(alpha)
    return total if beta == 0 else total + bias.scaled(beta)


def _convolution(x: Pair, weight: Pair, bias: Pair | None, *geometry: Any) -> Pair:
    y = x.times(weight, lambda a, b: aten.convolution(a, b, None, *geometry))
    return y + bias.each(lambda part: part.reshape(-1, *[1] * (y.real.ndim - 2))) if bias else y


def _are_equal(a: Any, b: Any) -> Any:
    a, b = Pair.of(a), Pair.of(b)
    return (a.real == b.real) & (a.imag == b.imag)


def _fft(x: Any, kind: str, *settings: Any) -> Any:
    z = Pair.of(x).each(lambda part: part if part.is_floating_point() else part.to(torch.get_default_dtype()))
    z = z.finite()
    real, imag = FFT_OF_PARTS(z.real, None if z.is_real else z.imag, kind, *settings)
    return real if kind in TO_REAL else Pair(real, imag)


def _ffts(x: Any, dims: Sequence[int], normalization: int, forward: bool) -> Any:
    """This and the next two are ATen's own, into which a saved program may have been decomposed."""
    kind, norm = ("fft", _NORMS[normalization]) if forward else ("ifft", _NORMS[2 - normalization])
    for dim in dims:
        x = _fft(x, kind, Pair.of(x).real.shape[dim], dim, norm)
    return x


def _ffts_from_real(x: torch.Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Any:
    first = _fft(x, "rfft" if onesided else "fft", x.shape[dims[-1]], dims[-1], _NORMS[normalization])
    return _ffts(first, dims[:-1], normalization, True)


def _ffts_to_real(z: Pair, dims: Sequence[int], normalization: int, length: Any) -> Any:
    return _fft(_ffts(z, dims[:-1], normalization, False), "irfft", length, dims[-1], _NORMS[2 - normalization])


def _roll(z: Pair, shifts: Sequence[Any], dims: Sequence[int] = ()) -> Pair:
    """By gathers, since the parts are joined afterwards: quirks.ABORTS_ON_NESTED_JOINS."""
    if not dims or not z.real.ndim:
        return _roll(z.each(torch.flatten), shifts, [0]).each(lambda part: part.reshape(z.real.shape))

    def rolled(part: torch.Tensor) -> torch.Tensor:
        for shift, dim in zip(shifts, dims):
            part = part.index_select(dim, torch.arange(part.shape[dim], device=part.device).roll(shift))
        return part

    return z.each(rolled)


def _vector_norm(z: Pair, *args: Any, dtype: Any = None) -> Any:
    return aten.linalg_vector_norm(z.abs(), *args, dtype=dtype and PARTS[dtype])


_PRODUCTS: dict[str, Rule] = {"mm": torch.mm, "bmm": torch.bmm, "mv": torch.mv, "dot": torch.dot}
_ARITHMETIC: dict[str, Rule] = {
    "add": lambda a, b, alpha=1: Pair.of(a) + Pair.of(b).scaled(alpha),
    "sub": lambda a, b, alpha=1: Pair.of(a) - Pair.of(b).scaled(alpha),
    "rsub": lambda a, b, alpha=1: Pair.of(b) - Pair.of(a).scaled(alpha),
    "mul": lambda a, b: Pair.of(a).times(Pair.of(b)),
    "div": lambda a, b, rounding_mode=None: Pair.of(a) / Pair.of(b),
    "reciprocal": lambda z: Pair(1) / z,
    "pow": _power,
    "sqrt": lambda z: _power(z, 0.5),
    "rsqrt": lambda z: _power(z, -0.5),
    "exp": _exp,
    "log": lambda z: Pair(z.abs().log(), z.angle()),
    "sin": lambda z: Pair(z.real.sin() * z.imag.cosh(), z.real.cos() * z.imag.sinh()),
    "cos": lambda z: Pair(z.real.cos() * z.imag.cosh(), -z.real.sin() * z.imag.sinh()),
    "sinh": lambda z: Pair(z.real.sinh() * z.imag.cos(), z.real.cosh() * z.imag.sin()),
    "cosh": lambda z: Pair(z.real.cosh() * z.imag.cos(), z.real.sinh() * z.imag.sin()),
    "sgn": _direction,
    **{name: partial(Pair.times, product=product) for name, product in _PRODUCTS.items()},
    **{name: partial(_added_product, _PRODUCTS[own]) for name, own in {"addmm": "mm", "baddbmm": "bmm"}.items()},
    "vdot": lambda a, b: a.conj().times(b, torch.dot),
    "convolution": _convolution,
}
_OTHERS: dict[str, Rule] = {
    "complex": Pair,
    "polar": Pair.polar,
    "view_as_complex": lambda x: Pair(*x.unbind(-1)),
    "view_as_real": lambda z: torch.stack([z.real, z.imag], -1),
    **dict.fromkeys(["_conj", "_conj_physical", "conj_physical"], Pair.conj),
    "roll": _roll,
    "abs": Pair.abs,
    "angle": Pair.angle,
    "eq": _are_equal,
    "ne": lambda a, b: ~_are_equal(a, b),
    "isnan": lambda z: z.real.isnan() | z.imag.isnan(),
    "linalg_vector_norm": _vector_norm,
    "var": lambda z, *args, **kwargs: aten.var(z.real, *args, **kwargs) + aten.var(z.imag, *args, **kwargs),
    "_fft_c2c": _ffts,
    "_fft_r2c": _ffts_from_real,
    "_fft_c2r": _ffts_to_real,
}
