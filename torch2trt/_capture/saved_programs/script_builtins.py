"""TorchScript's operations on numbers and containers, in Python, so that a dynamic size stays symbolic."""

from __future__ import annotations

import math
import operator
from typing import Any, Callable, Sequence

import torch

from ..._base.trees import leaves, map_leaves
from ..._ir.schemas import SYMBOLIC

# By the numbers that stand for them in a saved program.
_DTYPES = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool - - - bfloat16"
_AS_IN_PYTHON = "add sub mul neg floordiv eq ne lt le gt ge"


class SizeTensor:
    """A whole number that a trace keeps in a 0-d tensor, as it does each size. It becomes one only for a real op."""

    def __init__(self, number: Any, constant: torch.Tensor | None = None) -> None:
        self.number = number
        self.real = constant
        self.is_shared = False  # once an op may have viewed or written to `real`, only that counts

    def tensor(self, is_shared: bool = False) -> torch.Tensor:
        if self.real is None:
            self.real = torch.full((), self.number, dtype=torch.int64, device="cpu")
        self.is_shared |= is_shared
        return self.real


class SizeText(str):
    """Has a dynamic size's symbol in the place of its digits, and so will do only as a message."""

    def __add__(self, other: str) -> str:
        return SizeText(f"{self}{other}")

    def __radd__(self, other: str) -> str:
        return SizeText(f"{other}{self}")


def size_arithmetic(kind: str, args: Sequence[Any]) -> Any:
    """The result of an op on `SizeTensor`s, or None if it needs real tensors."""
    sizes = [x for x in args if isinstance(x, SizeTensor)]
    if not sizes or any(size.is_shared for size in sizes):
        return None
    if kind in ("aten::Int", "aten::IntImplicit", "aten::ScalarImplicit", "aten::item"):
        return args[0].number
    name = kind.partition("aten::")[2]
    function, is_in_place = _ON_SIZES.get(name.rstrip("_")), name.endswith("_")
    if not function or any(type(x) not in (SizeTensor, int, torch.SymInt, str) for x in args):
        return None
    if is_in_place and (args[0] is not sizes[0] or args[0].real is not None):
        return None
    number = function(*(x.number if isinstance(x, SizeTensor) else x for x in args))
    if number is None:
        return None
    result = args[0] if is_in_place else SizeTensor(number)
    result.number = number
    return result


def _plain(x: Any) -> Any:
    return x.item() if isinstance(x, torch.Tensor) else x


def _rounded_quotient(a: Any, b: Any, mode: str | None = None) -> Any:
    if mode == "trunc" and (a < 0) != (b < 0):
        return -(-a // b)
    return a // b if mode else None


def pinned(tree: Any) -> Any:
    """Makes each dynamic size a demand of the model's. Inside torch it would pass for the choice of a kernel."""
    return map_leaves(SYMBOLIC, lambda x: x.node.pytype(x), tree)


def _power(base: Any, exponent: Any) -> Any:
    """TorchScript's is a float, also of whole numbers."""
    if isinstance(base, SYMBOLIC) and not isinstance(exponent, SYMBOLIC) and _float(base) > 0:
        return _float(base) ** exponent
    return torch.ops.aten.pow.float(*map(float, pinned([base, exponent])))


def _is(a: Any, b: Any) -> bool:
    return a is b if a is None or b is None or isinstance(a, (list, dict)) else pinned(a) is pinned(b)


def _int(x: Any) -> Any:
    number = _plain(x)
    return torch.sym_int(number) if isinstance(number, (torch.SymInt, torch.SymFloat)) else int(number)


def _float(x: Any) -> Any:
    return torch.sym_float(_plain(x))


def _extreme(function: Callable[[Any, Any], Any], *args: Any) -> Any:
    best, *others = items = args[0] if len(args) == 1 else args
    for item in others:
        best = function(best, item)
    return _float(best) if any(isinstance(item, (float, torch.SymFloat)) for item in items) else best


def _tensor(data: Any, dtype: int | None = None, device: Any = None, requires_grad: bool = False) -> torch.Tensor:
    return torch.tensor(data, dtype=None if dtype is None else getattr(torch, _DTYPES.split()[dtype]), device=device)


def _set_item(container: Any, key: Any, value: Any) -> Any:
    container[key] = value
    return container


def _format(form: str, *args: Any) -> str:
    text = form.replace("{}", "\0").replace("%", "%%").replace("\0", "%s") % args
    varying: Any = (*SYMBOLIC, SizeText)
    return SizeText(text) if leaves(varying, (form, args)) else text


def _quotient(a: Any, b: Any) -> Any:
    """TorchScript's is infinite or NaN where Python's raises."""
    return a / b if isinstance(b, SYMBOLIC) or b else _float(a) * math.copysign(math.inf, b)


def raise_for_script(message: str, kind: str | None = None) -> None:
    raise RuntimeError(message)


def _named(namespace: str, **functions: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {f"{namespace}::{name}": function for name, function in functions.items()}


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "mul": operator.mul,
    "neg": operator.neg,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "div": _rounded_quotient,
}
# Where the first argument is a list or a dict, which they change.
CHANGES = _named(
    "aten",
    append=lambda items, item: items.append(item) or items,
    add_=operator.iadd,
    _set_item=_set_item,
    Delete=operator.delitem,
    sort=lambda items, reverse=False: items.sort(reverse=reverse),
    remove=list.remove,
    **{name: lambda x, *args, name=name: getattr(x, name)(*args) for name in ("extend", "insert", "pop", "reverse")},
    **{name: lambda x, *args, name=name: getattr(x, name)(*args) for name in ("clear", "update", "setdefault")},
)
# Where no argument is a tensor. Those with tensors have the same names.
WITHOUT_TENSORS = {
    **{f"aten::{name}": getattr(operator, name) for name in _AS_IN_PYTHON.split()},
    **_named(
        "aten",
        div=_quotient,
        remainder=operator.mod,
        floor=math.floor,
        ceil=math.ceil,
        sqrt=lambda x: _float(x) ** 0.5 if isinstance(x, SYMBOLIC) else torch.ops.aten.sqrt(x),
        pow=_power,
        __and__=operator.and_,
        __or__=operator.or_,
        slice=lambda items, start=None, end=None, step=1: items[start:end:step],
        copy=lambda items: items.copy(),
        tensor=_tensor,
        as_tensor=_tensor,
    ),
    **_named(
        "prim",
        min=lambda *args: _extreme(torch.sym_min, *args),
        max=lambda *args: _extreme(torch.sym_max, *args),
        abs=abs,
    ),
}
ALWAYS = {
    **_named(
        "aten",
        __getitem__=operator.getitem,
        __contains__=operator.contains,
        __is__=_is,
        __isnot__=lambda a, b: not _is(a, b),
        __not__=operator.not_,
        __range_length=lambda start, end, step: len(range(start, end, step)),
        __derive_index=lambda index, start, step: start + index * step,
        _unwrap_optional=lambda x: x,
        len=lambda x: x.shape[0] if isinstance(x, torch.Tensor) else len(x),
        dim=lambda x: x.ndim,
        is_contiguous=lambda x, *layout: torch.ops.aten.is_contiguous(x, *layout) if any(layout) else x.is_contiguous(),
        list=list,
        dict=dict,
        keys=list,
        values=lambda x: list(x.values()) if isinstance(x, dict) else x.values(),
        items=lambda x: list(x.items()),
        get=lambda x, *args: x.get(*args),
        list_with_default=lambda sizes, defaults: list(sizes),
        format=_format,
        str=lambda x: _format("{}", x),
        warn=lambda *args: None,
        Bool=bool,
        Int=_int,
        IntImplicit=_int,
        Float=_float,
        FloatImplicit=_float,
        ScalarImplicit=_plain,
    ),
    **_named(
        "prim",
        ListConstruct=lambda *items: list(items),
        DictConstruct=lambda *items: dict(zip(items[::2], items[1::2])),
        EnumName=lambda x: x.name,
        EnumValue=lambda x: x.value,
        TupleIndex=operator.getitem,
        unchecked_cast=lambda x: x,
        Uninitialized=lambda: None,
        Print=lambda *args: None,
        RaiseException=raise_for_script,
        device=lambda x: x.device,
        shape=lambda x: list(x.shape),
        data=lambda x: x.detach(),
        tolist=lambda x, *kind: x.tolist(),
    ),
}
