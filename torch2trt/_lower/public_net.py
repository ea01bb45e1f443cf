"""The `net` that an `@aten_converter` is given. All of it is public, unlike the `Net` behind it."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any, NoReturn, Sequence

import torch

from .. import _trt
from .._base.errors import Refused
from .._ir.sizes import Dim
from .arithmetic import Operand
from .layers import Tensor
from .net import Net


class PublicNet:
    def __init__(self, net: Net) -> None:
        self._net, self.network = net, net.network
        self.add, self.sub, self.mul = net.add, net.sub, net.mul
        self.eq, self.lt, self.gt, self.where = net.eq, net.lt, net.gt, net.where
        self.cast, self.constant = net.cast, net.constant

    def div(self, a: Operand, b: Operand) -> Tensor:
        return self._net.div(*map(self._as_float, self._net.promote(a, b)))

    def unary(self, operation: str, x: Tensor) -> Tensor:
        """A `trt.UnaryOperation` on floats, by name."""
        return self._net.unary(operation, self._as_float(x))

    def sum(self, x: Tensor, dims: Sequence[int], keepdim: bool = False) -> Tensor:
        x = x if x.dtype.is_floating_point else self._net.cast(x, torch.int64)
        return self._net.sum(x, sorted({_axis(x, dim) for dim in dims}), keepdim)

    def reshape(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        known = math.prod(length for length in shape if length != -1)
        return self._net.reshape(x, [math.prod(x.shape) // known if n == -1 else n for n in shape])

    def permute(self, x: Tensor, dims: Sequence[int]) -> Tensor:
        return self._net.permute(x, [_axis(x, dim) for dim in dims])

    def cat(self, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
        net, dtype = self._net, functools.reduce(torch.promote_types, (x.dtype for x in tensors))
        return net.cast(net.concat([net.as_number(net.cast(x, dtype)) for x in tensors], _axis(tensors[0], dim)), dtype)

    def to_trt(self, x: Tensor) -> Any:
        """The ITensor, for a layer of `network`."""
        return self._net.handle(x)

    def from_trt(self, itensor: Any) -> Tensor:
        """An output of a layer whose attributes are all set."""
        x = self._net.wrap(itensor, _trt.from_trt_dtype(itensor.dtype))
        return replace(x, handle=self._net.convert(itensor, torch.float32)) if x.dtype == torch.uint8 else x

    def refuse(self, reason: str) -> NoReturn:
        """Fails the conversion at the model's line, with its other problems."""
        raise Refused(reason)

    def _as_float(self, x: Tensor) -> Tensor:
        return x if x.dtype.is_floating_point else self._net.cast(x, torch.float32)


def _axis(x: Tensor, dim: int) -> int:
    if not -x.ndim <= dim < x.ndim:
        raise IndexError(f"a tensor with {x.ndim} axes has no axis {dim}")
    return dim % x.ndim
