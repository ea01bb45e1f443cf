"""What `.item()` gives in a trace: a number that is still a tensor, and so can go on into arithmetic."""

from __future__ import annotations

import math
import operator
import sys
from typing import Any, Callable

import numpy
import sympy
import torch

from .._base.trees import leaves, map_leaves
from .._ir.dtypes import LARGEST_EXACT
from .._ir.schemas import SYMBOLIC
from .isolation.messages import goes_only_into_a_message
from .isolation.model_code import model_stack
from .slack import (
    CANCELLED,
    TIED,
    Estimate,
    are_tied,
    cross_products,
    has_lost_digits,
    is_rounded,
    slack_as_float,
    slack_of,
)

MOST_LISTED = 64  # by `tolist`
_EXACT_ON_SIZES = ("RoundedSum", "RoundedProduct", "ToFloat", "FloorDiv")
_HALVINGS = [2**power for power in range(11)]
_PLAIN = (int, float, torch.SymInt, torch.SymFloat)
_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "true_divide", "pow"}
_TAKE_TENSORS = {
    *_ARITHMETIC,
    *("floor_divide", "floordiv", "remainder", "mod", "eq", "ne", "lt", "le", "gt", "ge"),
    *("clamp", "clip", "clamp_min", "clamp_max", "where"),
}
_FUNCTIONS = {
    getattr(math, name): getattr(torch, name) for name in ("sqrt", "log", "log2", "exp", "sin", "cos", "tanh")
}
_CANCELLING = (operator.add, operator.sub, torch.log, torch.log2, torch.sin, torch.cos)
_ROUNDINGS = {
    int: torch.trunc,
    math.trunc: torch.trunc,
    math.floor: torch.floor,
    math.ceil: torch.ceil,
    round: torch.round,
}


class Number:
    """It is no `float`, since Python and torch would then read its value without asking.

    Whatever needs a plain number asks the tensor for one, and the trace stops there.
    """

    __slots__ = (
        "bounds",
        "candidates",
        "exact",
        "floats",
        "is_computed",
        "is_narrow",
        "may_cancel",
        "quotient",
        "slack",
        "tensor",
    )
    __array_ufunc__ = None  # so that NumPy's scalars leave arithmetic to it

    def __init__(self, tensor: torch.Tensor, *sources: Any, is_computed: bool = False, slack: Any = None) -> None:
        """`sources` are the numbers that it is made of."""
        numbers, is_float = [one for one in sources if type(one) is Number], tensor.is_floating_point()
        self.tensor, self.slack = tensor, slack
        # In float32, where Python has a double.
        self.is_computed: bool = is_float and (is_computed or any(one.is_computed for one in numbers))
        # The values that it is made of, and of which only a call can tell whether they are whole.
        self.floats: dict[int, torch.Tensor] = {k: x for one in numbers for k, x in one.floats.items() if is_float}
        # Made of a float32 or a half, whose own rounding is as coarse as the engine's.
        self.is_narrow: bool = is_float and any(one.is_narrow for one in numbers)
        exact = {key: x for one in numbers for key, x in one.exact.items()}
        self.exact: dict[int, torch.Tensor] = exact if is_float else {id(tensor): tensor}  # its other sources
        self.may_cancel: bool = is_float and any(one.may_cancel for one in numbers)  # and so lose what Python keeps
        self.bounds: list[Any] = []  # the plain numbers that `min` or `max` may have made it
        self.candidates: list[Number] = []  # and the others
        self.quotient: tuple[torch.Tensor, torch.Tensor] | None = None  # of two numbers that are not computed

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return float if self.tensor.is_floating_point() else int

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __float__(self) -> float:
        return float(self.tensor)

    def __index__(self) -> int:
        return int(self.tensor)

    __int__ = __hash__ = __index__

    def __format__(self, form: str = "") -> str:
        frame = sys._getframe(1)
        if not model_stack(frame) or goes_only_into_a_message(frame):
            return "..."
        return format(self.__class__(self), form)

    __repr__ = __format__

    def __neg__(self) -> Number:
        return Number(-self.tensor, self, slack=self.slack)

    def __abs__(self) -> Number:
        return Number(self.tensor.abs(), self, slack=self.slack)

    def __round__(self, digits: int | None = None) -> Any:
        return self.rounded(round) if digits is None else round(float(self), digits)

    def __floor__(self) -> Any:
        return self.rounded(math.floor)

    def __ceil__(self) -> Any:
        return self.rounded(math.ceil)

    def rounded(self, function: Any) -> Any:
        """int(0.7 * 10) is 6 or 7, by the precision of the product, so only the tensor's own value is rounded."""
        if self.is_computed:
            return function(float(self))
        if self.slack is not None:
            torch._assert_async(
                self.tensor.abs() < LARGEST_EXACT, "This number has more digits than an engine's float32"
            )
        return Number(_ROUNDINGS[function](self.tensor).long()) if self.tensor.is_floating_point() else self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return with_numbers(lambda function, args, kwargs: function(*args, **kwargs), function, args, kwargs or {})


def listed(x: torch.Tensor, is_of_whole_numbers: bool = False) -> Any:
    """For `item` and `tolist`. A bool is decided at once, since `is True` must work."""
    if x.ndim:
        return [listed(row, is_of_whole_numbers) for row in x.unbind()]
    if x.dtype == torch.bool:
        return bool(x)
    number = Number(x.to(torch.float32 if x.is_floating_point() else torch.int64, copy=True))
    if x.is_floating_point() and not is_of_whole_numbers:
        number.floats = {id(number.tensor): number.tensor}
        number.is_narrow = x.dtype != torch.float64
    if x.is_floating_point() and not number.is_narrow:
        source = x.clone()
        number.exact = {id(source): source}
    if x.dtype == torch.float64:
        number.slack = slack_as_float(x)
    return number


def with_numbers(call: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Any:
    """Calls one of torch's functions, with tensors in the place of the numbers among its arguments."""
    full_name = getattr(function, "__name__", "")
    name = full_name.strip("_")
    name = name[1:] if name[:1] in "ri" and name[1:] in _TAKE_TENSORS else name
    for number in leaves(Number, (args, kwargs)):
        if number.may_cancel:  # its slack ends here
            is_divisor = "div" in name and not full_name.startswith("__r") and number is not args[0]
            role = "divisor" if is_divisor else "factor" if "div" in name or name == "mul" else "term"
            call(torch._assert_async, (_has_its_digits(number, role), CANCELLED), {})
    if name in ("full", "full_like", "new_full") and type(value := kwargs.get("fill_value", args[-1])) is Number:
        args, kwargs = map_leaves(Number, _like, (args, kwargs))
        return call(function, args, kwargs).copy_(value.tensor)
    if name in ("tensor", "as_tensor", "new_tensor") and len(args) == 1 + (name == "new_tensor"):
        return _filled(args[-1], call(function, map_leaves(Number, _like, args), kwargs))
    if name in ("getitem", "setitem", "masked_fill", "fill"):
        return call(function, *map_leaves(Number, lambda number: number.tensor, (args, kwargs)))
    operands = [x for x in leaves(torch.Tensor, (args, kwargs)) if name != "where" or x is not args[0]]
    if name not in _TAKE_TENSORS or "alpha" in kwargs or "out" in kwargs:
        return call(function, *map_leaves(Number, lambda number: number.__class__(number), (args, kwargs)))
    if name in _ARITHMETIC and operands[0].dtype == torch.float16:  # torch does not round such a number to half
        result = with_numbers(call, function, *map_leaves(torch.Tensor, torch.Tensor.float, (args, kwargs)))
        is_in_place = full_name in (f"{name}_", f"__i{name}__")
        return operands[0].copy_(result) if is_in_place else result.half()

    def promoted(number: Number) -> torch.Tensor:
        """A number gives way to any tensor of its kind, and a tensor only to one that has axes."""
        if not operands or operands[0].ndim:
            return number.tensor.to(args[0].device if name == "where" else operands[0].device)
        return number.tensor.to(operands[0].device, torch.result_type(operands[0], _like(number)))

    args, kwargs = map_leaves(Number, promoted, (args, kwargs))
    if name in ("clamp", "clip"):  # whose bounds must be both tensors or both numbers
        args, kwargs = map_leaves(_PLAIN, lambda bound: _tensor(bound, operands[0]), (args, kwargs))
    return call(function, args, kwargs)


def _has_its_digits(number: Number, role: str) -> torch.Tensor:
    return ~has_lost_digits(Estimate(number.tensor, number.slack), number.exact.values(), role)


def reads_a_tensor(function: Any, args: Any) -> bool:
    return (function in (int, float) or function in _FUNCTIONS) and len(args) == 1 and isinstance(args[0], torch.Tensor)


def followed(function: Any, *args: Any, **kwargs: Any) -> Any:
    """One of Python's own functions, on numbers of which some may be traced."""
    if reads_a_tensor(function, args) and not kwargs:
        args = (args[0].item(),)
    if kwargs or not any(type(one) is Number for one in args) or not all(isinstance(one, _PLAIN) for one in args):
        return function(*args, **kwargs)
    x = args[0]
    if function in (min, max) and len(args) > 1 and len({type(_like(one)) for one in args}) == 1:
        return _extreme(operator.lt if function is min else operator.gt, args)
    if len(args) > 1:
        return function(*args)
    if function in _FUNCTIONS:
        result = _FUNCTIONS[function](x.tensor)
        _require(result.isfinite() | ~x.tensor.isfinite(), f"{function.__name__} has no finite result")
        return _computed(result, _FUNCTIONS[function], x)
    if function is type:
        return x.__class__
    if function is float:
        return Number(x.tensor.float(), x, slack=x.slack if x.slack is not None else slack_as_float(x.tensor))
    return x.rounded(function) if function in _ROUNDINGS else function(x)


def _like(number: Any) -> Any:
    """A plain one of the same kind."""
    return 0.0 if isinstance(number, (float, torch.SymFloat)) else 0


def _tensor(number: Any, like: torch.Tensor) -> torch.Tensor:
    if type(number) is Number:
        return number.tensor.to(like.device)
    return torch.full((), number, dtype=torch.float32 if type(_like(number)) is float else None, device=like.device)


def _estimate(number: Any, like: torch.Tensor) -> Estimate:
    if type(number) is Number:
        return Estimate(_tensor(number, like), None if number.slack is None else number.slack.to(like.device))
    if type(number) is not torch.SymFloat:
        return Estimate.rounded(_tensor(number, like), is_rounded(number))
    size = number.node.expr
    rounds = any(map(_may_round, size.atoms(sympy.Function, sympy.Pow)))
    return Estimate.rounded(_tensor(number, like), rounds or any(is_rounded(float(n)) for n in size.atoms(sympy.Float)))


def _may_round(step: Any) -> bool:
    name = type(step).__name__
    return name not in _EXACT_ON_SIZES and not (name.endswith("TrueDiv") and step.args[1] in _HALVINGS)


def _computed(result: torch.Tensor, function: Any, *operands: Any) -> Number:
    number = Number(result, *operands, is_computed=True)
    if number.is_computed:
        estimates = [_estimate(one, result) for one in operands]
        if function in _CANCELLING:  # elsewhere the result's own slack covers an integer's rounding
            estimates = [Estimate(x, slack_as_float(x) if own is None else own) for x, own in estimates]
            number.may_cancel |= not number.is_narrow and any(own is not None for _, own in estimates)
        number.slack = slack_of(result, function, *estimates)
    return number


def _extreme(beats: Any, args: Any) -> Number:
    like = next(one.tensor for one in args if type(one) is Number)
    (best, slack), *others = (_estimate(one, like) for one in args)
    for value, own in others:
        is_better = beats(value, best)
        if slack is not None or own is not None:
            zero = torch.zeros_like(best)
            slack = torch.where(is_better, zero if own is None else own, zero if slack is None else slack)
        best = torch.where(is_better, value, best)
    number = Number(best, *args, is_computed=any(type(one) is not Number for one in args))
    number.slack = slack
    number.bounds = [bound for one in args for bound in (one.bounds if type(one) is Number else [one])]
    number.candidates = [each for one in args if type(one) is Number for each in one.candidates or [one]]
    return number


def _filled(data: Any, like: torch.Tensor) -> torch.Tensor:
    if isinstance(data, (list, tuple)):
        return torch.stack([_filled(item, like) for item in data])
    return (data.reshape(()) if isinstance(data, torch.Tensor) else _tensor(data, like)).to(like, copy=True)


def _require(holds: torch.Tensor, message: str) -> None:
    """Python raises where torch would go on with NaN or infinity."""
    torch._assert_async(holds, f"Python would raise: {message}")


def _arithmetic(name: str, is_reflected: bool) -> Any:
    function = getattr(operator, name)

    def method(self: Number, other: Any) -> Any:
        other = other.item() if isinstance(other, numpy.generic) else other
        if not isinstance(other, _PLAIN):
            return NotImplemented
        a, b = (other, self) if is_reflected else (self, other)
        is_whole = type(_like(a)) is type(_like(b)) is int
        is_natural = type(b) is int and b >= 0
        if (name in ("floordiv", "mod") and not is_whole) or (name == "pow" and is_whole and not is_natural):
            return function(float(a), float(b))  # the first jumps, and the second's type depends on a sign
        x, y = (_tensor(one, self.tensor) for one in (a, b))
        if name in ("truediv", "floordiv", "mod") and (type(b) is Number or isinstance(b, SYMBOLIC) or not b):
            _require(y != 0, "division by zero")
        if name == "truediv" and type(b) is Number and b.may_cancel:
            torch._assert_async(_has_its_digits(b, "divisor"), CANCELLED)
        if name == "pow" and not is_natural:
            _require(~((x < 0) & (y != y.trunc())) & ~((x == 0) & (y < 0)), "the power is not a real number")
        result = _computed(function(x, b if name == "pow" and type(b) in (int, float) else y), function, a, b)
        if name == "truediv" and not any(one.is_computed if type(one) is Number else is_rounded(one) for one in (a, b)):
            result.quotient = x.float(), y.float()
        return result

    return method


def _refuse_a_tie(number: Number, other: Any) -> None:
    """Only one that comes of whole numbers. Any other is an accident, like a near-tie of two scores."""
    like = number.tensor
    # The caller makes up for the rounding of a plain threshold.
    threshold = Estimate(_tensor(other, like)) if type(other) is float else _estimate(other, like)
    if (tied := are_tied(_estimate(number, like), threshold)) is not None:
        for x in {**number.floats, **(other.floats if type(other) is Number else {})}.values():
            tied = tied & (x.floor() == x).to(like.device)
        torch._assert_async(~tied, TIED)


def _comparison(name: str) -> Any:
    def method(self: Number, other: Any) -> Any:
        other = other.item() if isinstance(other, numpy.generic) else other
        if not isinstance(other, _PLAIN):
            return NotImplemented
        function = getattr(operator, name)
        if self.quotient and (products := cross_products(*self.quotient, other)):
            return bool(function(*products))
        is_bound = type(other) is float and any(type(bound) is float and bound == other for bound in self.bounds)
        for number in self.candidates if is_bound else [self]:  # a bound equals itself, however it is rounded
            _refuse_a_tie(number, other)
        if is_rounded(other) and not math.isnan(other) and not is_bound:
            nearest = float(numpy.float32(other))
            # Python compares in double. No float32 lies between the two, so only `nearest` itself needs care.
            if name in ("eq", "ne"):
                return name == "ne"
            function = getattr(operator, name[0] + ("e" if function(nearest, other) else "t"))
        return bool(function(self.tensor, _tensor(other, self.tensor)))

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Number, f"__{_name}__", _arithmetic(_name, is_reflected=False))
    setattr(Number, f"__r{_name}__", _arithmetic(_name, is_reflected=True))
for _name in ("lt", "le", "eq", "ne", "gt", "ge"):
    setattr(Number, f"__{_name}__", _comparison(_name))
