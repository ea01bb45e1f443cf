"""What an installed library that uses no torch keeps changing is state, like the model's own."""

from types import ModuleType

import numpy as np
import pytest

from support import assert_matches_eager, assert_points_at, floats, refusal

X = floats(4)
SOURCE = """
import contextlib, datetime, itertools, os, random, time, types
from os import getenv
from numpy import datetime64
from time import monotonic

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

places, tracker, generator = {"frames": [0]}, types.SimpleNamespace(count=0), random.Random()

def nested():
    places["frames"][0] += 1
    return places["frames"][0]

def _advanced(one):
    one.count += 1
    return one.count

def passed_on():
    return _advanced(tracker)

def _counter(count=0):
    def enclosed():
        nonlocal count
        count += 1
        return count
    return enclosed

enclosed = _counter()

def by_default(calls=[]):
    calls.append(1)
    return len(calls)

def drawn():
    return generator.randrange(101)

def checked_seed(seed):
    import numpy
    return numpy.random.mtrand._rand if seed is None else numpy.random.RandomState(seed)

def chosen(seed=None):
    return checked_seed(seed).randint(100)

def stamp():
    import datetime
    return datetime.datetime.now().isoformat()

def is_night():
    return datetime.datetime.now().hour > 24

def is_late():
    return datetime64("now") > datetime64("2100")

def seconds():
    return int(time.time())

def uptime():
    return monotonic()

def age(clocks=(monotonic,)):
    return clocks[0]()

def mode():
    return os.environ.get("LIBRARY_MODE", "day")

def is_dark():
    return getenv("LIBRARY_MODE", "day").lower() == "night"

def is_known():
    return os.environ.get("LIBRARY_MODE", "day") in {"dusk", "night"}

def is_flipped():
    return "LIBRARY_MODE" in os.environ

@contextlib.contextmanager
def timed():
    start = time.perf_counter()
    yield start
    if getenv("LIBRARY_VERBOSE"):
        print(f"{time.perf_counter() - start:.3f} s")

def logged(number):
    if int(getenv("LIBRARY_VERBOSE", "0")):
        print(int(time.time()), monotonic())
    return number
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


@pytest.mark.parametrize("name", ["nested", "passed_on", "enclosed", "by_default", "drawn"])
def test_state_is_found_wherever_it_is_kept(name):
    function = getattr(library, name)

    def logging(x):
        print(function())
        return x * 2

    assert "may depend on" in refusal(lambda x: x * 2 if function() > 1000 else x, X)
    assert_matches_eager(logging, X)


def test_numpys_global_generator_is_found_behind_scipy():
    scipy = pytest.importorskip("scipy")
    pytest.importorskip("scipy.stats")
    stats, generator = scipy.stats, np.random.mtrand._rand

    def beside_another(x):
        print(stats.poisson.rvs(3))
        return -x if stats.bernoulli.rvs(0.01) else x

    for model in (beside_another, lambda x: -x if stats.bernoulli(0.01).rvs() else x):
        assert "random number" in refusal(model, X)
    assert_matches_eager(
        lambda x: x * float(stats.norm.cdf(0.3) + stats.norm.rvs(random_state=np.random.RandomState(0))), X
    )
    assert stats.bernoulli.random_state is generator is np.random.mtrand._rand


def test_so_it_is_where_a_library_takes_it_for_a_seed_of_none():
    assert_points_at(refusal(lambda x: -x if library.chosen() == 7 else x, X), "library.chosen()")
    assert_matches_eager(lambda x: x * library.chosen(seed=3), X)


READINGS = {
    "is_night": ("now()", lambda: library.is_night()),
    "is_late": ("datetime64", lambda: library.is_late()),
    "seconds": ("time.time()", lambda: library.seconds() % 100_000 == 7),
    "uptime": ("time.monotonic()", lambda: library.uptime() > 1e9),
    "age": ("monotonic()", lambda: library.age() > 1e9),
    "mode": ("LIBRARY_MODE", lambda: library.mode() == "night"),
    "is_dark": ("LIBRARY_MODE", lambda: library.is_dark()),
    "is_known": ("LIBRARY_MODE", lambda: library.is_known()),
    "is_flipped": ("LIBRARY_MODE", lambda: library.is_flipped()),
}


@pytest.mark.parametrize("name", READINGS)
def test_a_result_that_depends_on_its_clock_or_environment_is_refused(name):
    source, test = READINGS[name]
    assert source in refusal(lambda x: x * 2 if test() else x, X)
    assert type(library.monotonic) is type(len)


def test_readings_that_reach_no_result_convert():
    def model(x):
        with library.timed() as start:
            print(start, library.seconds(), library.mode(), library.stamp())
            return x * library.logged(3)

    assert_matches_eager(model, X)
