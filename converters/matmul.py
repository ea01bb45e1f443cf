"""Matrix products, which is what `nn.Linear` and `torch.matmul` come down to."""

from __future__ import annotations

from ._vocabulary import Net, Operand, Precision, Refused, Tensor, aten, converter


@converter(aten.mm.default, aten.bmm.default, precision=Precision.HALF)
def mm(net: Net, a: Tensor, b: Tensor) -> Tensor:
    if not a.dtype.is_floating_point or a.shape[-1] == 0:
        raise Refused("only non-empty matrices of floats can be multiplied")
    return net.matmul(a, b)


@converter(aten.addmm.default, precision=Precision.HALF)
def addmm(net: Net, bias: Tensor, a: Tensor, b: Tensor, beta: Operand = 1, alpha: Operand = 1) -> Tensor:
    product = mm(net, a, b) if alpha == 1 else net.mul(mm(net, a, b), alpha)
    if beta == 0:  # eager then ignores even NaN in the bias
        return product
    return net.add(product, bias if beta == 1 else net.mul(bias, beta))
