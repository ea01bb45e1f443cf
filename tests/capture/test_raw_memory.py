"""State in objects that keep bare numbers, and chance that comes as an object."""

import array
import ctypes
import multiprocessing
import operator
import uuid

import pytest

from support import Net, assert_matches_eager, assert_points_at, floats, refusal

FIRST = operator.itemgetter(0), lambda cell, number: cell.__setitem__(0, number)
VALUE = operator.attrgetter("value"), lambda cell, number: setattr(cell, "value", number)
COUNTERS = {
    "bytearray": (lambda: bytearray(1), *FIRST),
    "array": (lambda: array.array("d", [0]), *FIRST),
    "a C array": (lambda: (ctypes.c_int * 1)(), *FIRST),
    "a C number": (ctypes.c_int, *VALUE),
    "shared between processes": (lambda: multiprocessing.Value("i"), *VALUE),
}


@pytest.mark.parametrize("kind", COUNTERS)
def test_a_counter_in_raw_memory_is_refused_and_put_back(kind):
    make, read, write = COUNTERS[kind]

    def forward(x, calls):
        write(calls, read(calls) + 1)
        return x * 2 if read(calls) > 100 else x + 1

    model = Net(forward, calls=make())
    assert "A call changes self.calls" in refusal(model, floats(3))
    assert read(model.calls) == 0


def test_raw_memory_that_is_only_read_converts():
    assert_matches_eager(Net(lambda x, gains: x * gains[0], gains=array.array("d", [3])), floats(3))


def test_a_branch_on_a_random_identifier_is_refused():
    assert_points_at(refusal(lambda x: x * 2 if uuid.uuid4().int % 1000 == 0 else x + 1, floats(3)), "uuid4")


def test_an_identifier_that_is_only_kept_converts():
    assert_matches_eager(Net(lambda x, log: [log.append(str(uuid.uuid4())), x + 1][1], log=[]), floats(3))
