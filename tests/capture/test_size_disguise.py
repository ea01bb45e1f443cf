"""A dynamic size's class, text and hash. Each branch here is taken only at 7, which no named shape has."""

import contextlib
import copy
import decimal
import functools
import json
import logging
import math
import numbers
import warnings

import numpy as np
import pytest
import torch
from test_python_on_sizes import library

import torch2trt
from support import assert_matches_eager, assert_points_at, convert, floats, on_device, refusal, runner

RANGE = {"min_shapes": [(3,)], "max_shapes": [(9,)]}
EVERY_LENGTH = [[floats(n)] for n in range(3, 10)]
TABLE = {7: -1, "7": -1}
logger = logging.getLogger(__name__)


@functools.singledispatch
def is_whole(n):
    return False


is_whole.register(int, lambda n: True)
TRUE_IN_EAGER = [
    lambda n: type(n) is int and type(n / 2) is float and type(n > 4) is bool,
    lambda n: set(map(type, [n, 1])) == {int} and type(n).__name__ == "int",
    lambda n: n.__class__ is int and is_whole(n),
    lambda n: isinstance(n, int) and isinstance(n / 2, float) and not isinstance(n, float),
    lambda n: isinstance(n, numbers.Integral) and np.isscalar(n),
    lambda n: not isinstance(n, torch.SymInt),
    library("def asks(n):\n    return type(n) is int and isinstance(n, int)")["asks"],
]


@pytest.mark.parametrize("question", TRUE_IN_EAGER)
def test_a_size_has_eagers_type(question):
    def forward(x):
        n = x.shape[0]
        return x + (n % 4 // 3 * (n // 7) if question(n) else 0)

    assert_matches_eager(forward, floats(5), also=EVERY_LENGTH, **RANGE)


def test_a_count_has_eagers_type():
    def forward(x):
        n = x[x > 100].shape[0]
        return x + (n if type(n) is int else 0)

    assert_matches_eager(forward, floats(5), also=[[floats(5) + 200]])


def test_a_tensor_has_eagers_type():
    assert_matches_eager(
        lambda x: x.clamp(max=99) if type(x) is torch.Tensor else x, floats(5), also=[[floats(5) + 200]]
    )


def logged_and_compared(n):
    text = f"{n}"
    logger.info(text)
    return text == "7"


def kept_in_a_list(n):
    info = []
    info.append(str(n))
    return "7" in info


def caught(n):
    try:
        return TABLE[n]
    except Exception:
        return 0


def caught_by_text(n):
    with contextlib.suppress(KeyError):
        TABLE["%s" % n]  # noqa: UP031
        return True


def name_of(n):
    return f"{n:03d}"


SEVEN = {
    "str(n) ==": lambda n: str(n) == "7",
    "repr([n])": lambda n: "7" in repr([n]),
    "{n / 2}": lambda n: f"{n / 2}" == "3.5",
    "{n == 7}": lambda n: TABLE.get(f"{n == 7}{n}"[4:]),
    "torch.Size": lambda n: "7" in str(torch.Size([n])),
    '"%d"': lambda n: "%d" % n == "7",  # noqa: UP031
    "{n:03d}": lambda n: name_of(n) == "007",
    "join": lambda n: "".join(str(m) for m in [n]) == "7",
    "bit_length": lambda n: hasattr(n, "bit_length") and n.bit_length() == 3 and n > 6,
    'text = f"{n}"': logged_and_compared,
    "info.append": kept_in_a_list,
    "TABLE[n]": caught,
    'TABLE["%s"': caught_by_text,
}


@pytest.mark.parametrize("source", SEVEN)
def test_a_branch_on_text_or_on_a_caught_error_is_refused(source):
    assert_points_at(refusal(lambda x: -x if SEVEN[source](x.shape[0]) else x + 0, floats(5), **RANGE), source)


def test_text_that_only_goes_into_a_message_converts():
    def forward(x, is_loud=True):
        n = x.shape[0]
        print(f"{n:3d} of {x.shape}", "loud" if is_loud else "quiet", "%d" % n, end=str(n / 2))  # noqa: UP031
        logger.debug("%s by %s", name_of(n), "x".join(str(m) for m in x.shape))
        logging.getLogger("sizes").info(", ".join([repr(m) for m in x.shape]))
        message = f"{n} rows"
        message += " of {}".format(tuple(x.shape))  # noqa: UP032
        with warnings.catch_warnings(record=True):
            warnings.warn(
                message,
                stacklevel=1,
            )
        torch._assert(n > 0, f"there are {n}")
        assert n > 0, message
        if n > 100:
            raise ValueError(message)
        with torch.profiler.record_function(f"{n} rows"):
            return x * n

    assert_matches_eager(forward, floats(5), also=EVERY_LENGTH, **RANGE)


def is_set(flag):
    return flag is True


@pytest.mark.parametrize(
    "question", [lambda n: (n == 7) is True, lambda n: (n / 7 != 1) is False, lambda n: is_set(n == 7)]
)
def test_a_comparison_that_is_tested_by_identity_is_a_branch(question):
    run = runner(convert(lambda x: -x if question(x.shape[0]) else x + 1, floats(5), **RANGE))
    assert run(on_device(torch.ones(6))).tolist() == [2] * 6
    with pytest.raises(ValueError, match="valid only where"):
        run(on_device(torch.ones(7)))


@pytest.mark.parametrize(
    "question", [lambda n: decimal.Decimal(n) == 7, lambda n: json.dumps(n) == "7", lambda n: ~n == -8]
)
def test_an_error_that_only_a_traced_size_causes_is_refused_though_it_is_caught(question):
    def tried(x):
        try:
            return -x if question(x.shape[0]) else x + 1
        except Exception:
            return x + 1

    def suppressed(x):
        with contextlib.suppress(TypeError):
            x = -x if question(x.shape[0]) else x
        return x + 1

    for forward in tried, suppressed:
        assert_points_at(refusal(forward, floats(5), **RANGE), "if question(")


def test_an_error_that_eager_catches_too_is_harmless():
    def forward(x):
        try:
            (n,) = x.shape[0]
        except TypeError:
            n = x.shape[0]
        return x * n

    assert_matches_eager(forward, floats(5), also=EVERY_LENGTH, **RANGE)


def test_an_error_that_a_library_catches_is_found():
    source = """
        def is_rare(n):
            try:
                return json.dumps(n) == "7"
            except TypeError:
                return False
    """
    is_rare = library(source, json=json)["is_rare"]
    assert "the model catches it" in refusal(lambda x: -x if is_rare(x.shape[0]) else x + 1, floats(5), **RANGE)


def test_a_library_may_go_round_its_cache():
    source = """
        cached = functools.lru_cache(lambda n: n * 2)

        def doubled(n):
            try:
                return cached(n)
            except TypeError:
                return cached.__wrapped__(n)
    """
    doubled = library(source, functools=functools)["doubled"]
    assert_matches_eager(lambda x: x * doubled(x.shape[0]), floats(5), also=EVERY_LENGTH, **RANGE)


def test_the_remainder_of_a_root_is_named():
    message = refusal(lambda x: x * (math.sqrt(x.shape[0]) % 2), floats(5), **RANGE)
    assert "an engine cannot compute" in message
    assert_points_at(message, "% 2")


def test_a_branch_on_the_remainder_of_a_root_is_checked():
    run = runner(convert(lambda x: -x if math.sqrt(x.shape[0] + 2) % 1 == 0 else x + 1, floats(5), **RANGE))
    assert run(on_device(torch.ones(6))).tolist() == [2] * 6
    with pytest.raises(ValueError, match="% 1 == 0"):
        run(on_device(torch.ones(7)))


def test_a_wrapper_that_copies_its_network_is_told_what_to_convert():
    class Predictor(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = torch.nn.BatchNorm1d(3)

        def forward(self, x):
            return copy.deepcopy(self.model)(x)

    verdict = str(torch2trt.check(on_device(Predictor().eval()), [on_device(floats(2, 3))]))
    assert "convert its .model" in verdict
    assert_points_at(verdict, "copy.deepcopy")
