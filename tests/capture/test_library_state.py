"""What an installed library that uses no torch keeps changing is state, like the model's own."""

from types import ModuleType

import pytest

from support import assert_matches_eager, floats, refusal

X = floats(4)
SOURCE = """
import itertools

frames, history, stats, ids, cache = 0, [], {"calls": 0}, itertools.count(), {}

def next_frame():
    global frames
    frames += 1
    return frames

def is_warm():
    history.append(1)
    return len(history) > 100

def calls():
    stats["calls"] += 1
    return stats["calls"]

def next_id():
    return next(ids)

class Track:
    count = 0

    @staticmethod
    def next_id():
        Track.count += 1
        return Track.count

def doubled(number):
    global frames
    frames += 1
    return cache.setdefault(number, 2 * number)
"""
library = ModuleType("library")
library.__file__ = "/site-packages/library.py"


@pytest.fixture(autouse=True)
def fresh_library():
    exec(compile(SOURCE, library.__file__, "exec"), vars(library))


TESTS = {
    "frames": lambda: library.next_frame() % 100 == 99,
    "history": lambda: library.is_warm(),
    "stats['calls']": lambda: library.calls() > 100,
    "next(ids)": lambda: library.next_id() > 100,
    "Track.count": lambda: library.Track.next_id() > 100,
}


@pytest.mark.parametrize("name", TESTS)
def test_a_result_that_depends_on_it_is_refused(name):
    assert f"may depend on {name}" in refusal(lambda x: x * 2 if TESTS[name]() else x, X)


def test_a_variable_that_the_model_reads_itself_is_found():
    def model(x):
        library.next_frame()
        return x * 2 if library.frames > 100 else x

    assert "may depend on frames" in refusal(model, X)


def test_a_cache_and_a_counter_that_reaches_no_result_convert():
    assert_matches_eager(lambda x: x * library.doubled(3), X)
