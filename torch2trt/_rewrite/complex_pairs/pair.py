"""Complex arithmetic on real tensors."""

from __future__ import annotations

import operator
from itertools import zip_longest
from typing import Any, Callable

import torch

from ..._ir.fourier_ops import FINITE_PART


class Pair:
    """Each part is a tensor or a number. The imaginary part of a real operand is the number 0, and costs no layers."""

    def __init__(self, real: Any, imag: Any = 0) -> None:
        self.real, self.imag = real, imag

    @staticmethod
    def of(x: Any) -> Pair:
        return x if isinstance(x, Pair) else Pair(x.real, x.imag) if isinstance(x, complex) else Pair(x)

    @staticmethod
    def polar(size: Any, angle: torch.Tensor) -> Pair:
        return Pair(size * angle.cos(), size * angle.sin())

    @property
    def is_real(self) -> bool:
        return _is_zero(self.imag)

    def alike(self) -> list[torch.Tensor]:
        """Both parts as tensors of one shape."""
        like = self.real if isinstance(self.real, torch.Tensor) else self.imag
        parts = [x if isinstance(x, torch.Tensor) else torch.full_like(like, x) for x in (self.real, self.imag)]
        # torch 2.1's broadcast_tensors cannot take dynamic sizes.
        lengths = zip_longest(*(reversed(x.shape) for x in parts), fillvalue=1)
        shape = [b if isinstance(a, int) and a == 1 else a for a, b in lengths][::-1]
        return [x if list(x.shape) == shape else x.expand(shape) for x in parts]

    def each(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Pair:
        """Changes the parts that are tensors."""
        return Pair(*(function(x) if isinstance(x, torch.Tensor) else x for x in (self.real, self.imag)))

    def finite(self) -> Pair:
        """The same, but a call fails unless it is."""
        if self.is_real:
            return self.each(lambda part: FINITE_PART(part, part))
        real, imag = self.alike()
        return Pair(FINITE_PART(real, imag), FINITE_PART(imag, real))

    def conj(self) -> Pair:
        return Pair(self.real, -self.imag)

    def abs(self) -> torch.Tensor:
        return torch.hypot(*self.alike())

    def angle(self) -> torch.Tensor:
        return torch.atan2(*reversed(self.alike()))

    def times(self, other: Pair, product: Callable[[Any, Any], Any] = operator.mul) -> Pair:
        """`product` is any that is linear in both of its operands, such as a convolution."""

        def term(a: Any, b: Any) -> Any:
            return 0 if _is_zero(a) or _is_zero(b) else product(a, b)

        real = _sum(product(self.real, other.real), term(self.imag, other.imag), operator.sub)
        return Pair(real, _sum(term(self.real, other.imag), term(self.imag, other.real)))

    def scaled(self, factor: Any) -> Pair:
        return self if isinstance(factor, (int, float)) and factor == 1 else self.times(Pair.of(factor))

    def __add__(self, other: Pair) -> Pair:
        return Pair(_sum(self.real, other.real), _sum(self.imag, other.imag))

    def __sub__(self, other: Pair) -> Pair:
        return Pair(_sum(self.real, other.real, operator.sub), _sum(self.imag, other.imag, operator.sub))

    def __truediv__(self, other: Pair) -> Pair:
        """By way of the divisor's direction, since the square of its size may overflow."""
        if other.is_real:
            return Pair(self.real / other.real, self.imag / other.real)
        size = Pair(other.abs() if isinstance(other.imag, torch.Tensor) else abs(complex(other.real, other.imag)))
        return self.times((other / size).conj()) / size

    def __pow__(self, exponent: int) -> Pair:
        """From 1 up."""
        if exponent == 1:
            return self
        root = self ** (exponent // 2)
        return root.times(root).times(self) if exponent % 2 else root.times(root)


def _is_zero(x: Any) -> bool:
    return isinstance(x, (int, float)) and x == 0


def _sum(a: Any, b: Any, operation: Callable[[Any, Any], Any] = operator.add) -> Any:
    return a if _is_zero(b) else b if _is_zero(a) and operation is operator.add else operation(a, b)
