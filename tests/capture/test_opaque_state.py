"""State in memory that no snapshot sees. Each threshold here lies far beyond the calls that a conversion makes."""

import collections
import csv
import decimal
import functools
import hashlib
import io
import itertools
import json
import logging
import re
import threading
import types
import zlib

import numpy as np
import pytest
import torch
from test_hidden_state import X, assert_passes

import torch2trt
from support import TEST_OPS, Net, assert_matches_eager, assert_points_at, convert, on_device, refusal


class Journal(io.StringIO):
    pass


def written(file):
    file.write("a")
    return file


def updated(digest):
    digest.update(b"a")
    return digest


def filled(file):
    array = np.zeros(1, np.uint8)
    file.readinto(array)
    return array[0]


def last_of(array):
    array[-1] += 1
    return array[-1]


# How to make the object, and what is true of it only after many calls.
COUNTERS = {
    "tell()": (io.StringIO, lambda kept: written(kept).tell() > 999),
    "getvalue()": (Journal, lambda kept: len(written(kept).getvalue()) > 999),
    'kept[0]["log"]': (lambda: ({"log": io.StringIO()},), lambda kept: written(kept[0]["log"]).tell() > 999),
    "kept[1][0]": (lambda: (0, (io.StringIO(),)), lambda kept: written(kept[1][0]).tell() > 999),
    "read(1)": (lambda: io.BytesIO(b"a" * 999), lambda kept: not kept.read(1)),
    "file.readinto": (lambda: io.BytesIO(b"a" * 999), lambda kept: not filled(kept)),
    "json.load": (io.StringIO, lambda kept: (kept.write("1"), kept.seek(0), json.load(kept))[2] > 10**99),
    "digest()": (hashlib.sha256, lambda kept: updated(kept).digest()[:3] == b"abc"),
    "compress(": (zlib.compressobj, lambda kept: kept.compress(b"a") == b"b"),
    "kept() > 999": (lambda: itertools.count().__next__, lambda kept: kept() > 999),
    "kept() > 998": (lambda: functools.partial(next, itertools.count()), lambda kept: kept() > 998),
    "random_raw": (np.random.PCG64, lambda kept: kept.random_raw() == 1),
    "bit_generator": (np.random.default_rng, lambda kept: kept.bit_generator.random_raw() == 1),
    "acquire": (lambda: threading.Semaphore(999), lambda kept: not kept.acquire(blocking=False)),
    "cache_info": (lambda: functools.lru_cache(abs), lambda kept: kept(1) and kept.cache_info().hits > 999),
    "last_of(kept)": (lambda: np.ma.zeros(3), lambda kept: last_of(kept) > 999),
}


@pytest.mark.parametrize("source", COUNTERS)
def test_what_an_opaque_object_tells_is_refused_where_it_decides(source):
    make, is_late = COUNTERS[source]
    model = Net(lambda x, kept: -x if is_late(kept) else x + 1, kept=(kept := make()))
    message = refusal(model, X)
    assert "may depend on" in message
    assert source in message or "-x if is_late" in message
    assert model.kept is kept


def next_token(scanner):
    return scanner.match()


def is_spent(scanner):
    token = next_token(scanner)
    return token is None


def test_a_result_that_may_become_none_is_refused_only_where_that_decides():
    scanner = re.compile("a").scanner("a" * 999)
    for forward in (
        lambda x, scanner: -x if scanner.match() is None else x + 1,
        lambda x, scanner: -x if is_spent(scanner) else x + 1,
        lambda x, scanner: -x if (lambda token: token is None)(scanner.match()) else x + 1,
        lambda x, scanner: -x if any(None is token for token in [scanner.match()]) else x + 1,
    ):
        assert "may depend on what self.scanner keeps" in refusal(Net(forward, scanner=scanner), X)
    assert_passes(Net(lambda x, scanner: (is_spent(scanner), x + 1)[1], scanner=scanner))


def test_a_truth_that_is_tested_by_identity_is_tried_both_ways():
    model = Net(lambda x, event: -x if event.is_set() is True else x + 1, event=threading.Event())
    assert "self.event" in refusal(model, X)


@pytest.mark.parametrize("mode", ["w", "r"])
def test_a_files_position_is_refused(mode, tmp_path):
    (tmp_path / "file").write_text("a" * 9999)
    with open(tmp_path / "file", mode) as file:
        model = Net(lambda x, file: -x if file.seek(file.tell() + 1) > 999 else x + 1, file=file)
        assert "self.file" in refusal(model, X)


def test_an_object_is_found_in_a_default_argument_and_when_the_first_call_makes_it():
    def by_default(x, log=io.StringIO()):  # noqa: B008
        return -x if written(log).tell() > 999 else x + 1

    def made_late(x, logs):
        return -x if written(logs["all"]).tell() > 999 else x + 1

    assert_points_at(refusal(by_default, X), "written(log).tell()")
    assert type(by_default.__defaults__[0]) is io.StringIO
    assert_points_at(refusal(Net(made_late, logs=collections.defaultdict(io.StringIO)), X), 'logs["all"]')


@pytest.mark.parametrize("size", [None, 4])
def test_an_object_that_a_cache_hands_out_is_state(size):
    @functools.lru_cache(size)
    def shared():
        return {"calls": 0}

    def forward(x):
        shared()["calls"] += 1
        return -x if shared()["calls"] > 999 else x + 1

    assert_points_at(refusal(forward, X), "> 999")
    assert shared.cache_info().currsize == 1
    log = functools.lru_cache(size)(lambda: io.StringIO())
    assert_points_at(refusal(lambda x: -x if written(log()).tell() > 999 else x + 1, X), "log()")


def test_a_cpp_class_of_torchs_is_refused():
    profile = torch.classes.profiling._ScriptProfile()
    dump = profile._dump_stats
    assert_points_at(refusal(lambda x: -x if profile._dump_stats() else x + 1, X), "profile._dump_stats()")
    assert_points_at(refusal(lambda x: -x if dump() else x + 1, X), "dump()")


def test_a_background_subtractor_and_opencvs_clock_are_refused():
    cv2 = pytest.importorskip("cv2")
    frame, subtractor = np.zeros((4, 4), np.uint8), cv2.createBackgroundSubtractorMOG2()
    assert_points_at(refusal(lambda x: -x if subtractor.apply(frame).max() == 7 else x + 1, X), "subtractor.apply")
    assert_points_at(refusal(lambda x: -x if cv2.getTickCount() < 0 else x + 1, X), "getTickCount")
    assert_passes(lambda x: x * float(cv2.getGaussianKernel(3, 1)[0, 0]))


@pytest.fixture(scope="session")
def ops():
    """Their counter is out of a snapshot's reach, as a compiled kernel's is."""
    ticks = itertools.count().__next__
    kernels = {
        "number() -> int": ticks,
        "tensor() -> Tensor": lambda: torch.tensor(ticks() // 999),
        "added(Tensor x) -> Tensor": lambda x: x + ticks() // 999,
        "doubled(Tensor x) -> Tensor": lambda x: x * 2,
    }
    for schema, kernel in kernels.items():
        TEST_OPS.impl(TEST_OPS.define(schema), kernel, "CompositeImplicitAutograd")
    return torch.ops.test_ops


OP_USES = {
    "number()": lambda x, ops: -x if ops.number() > 9999 else x + 1,
    "tensor()": lambda x, ops: x + ops.tensor(),
    ".item()": lambda x, ops: -x if (ops.added(torch.zeros(())) * 2).item() > 9 else x + 1,
}


@pytest.mark.parametrize("source", OP_USES)
def test_what_a_custom_op_keeps_is_refused(source, ops):
    message = refusal(lambda x: OP_USES[source](x, ops), X)
    assert "the op test_ops" in message
    assert_points_at(message, source)


def test_a_custom_op_on_weights_is_still_computed_at_conversion(ops):
    assert_matches_eager(Net(lambda x, weight: x * ops.doubled(weight), weight=torch.ones(6)), X)


def test_an_extensions_function_is_refused_unless_only_the_first_call_uses_it():
    extension, kept = pytest.importorskip("markupsafe._speedups"), []
    escape = getattr(extension, "_escape_inner", None) or extension.escape

    def once(x):
        kept[:] = kept or [len(escape("<"))]
        return x * kept[0]

    assert_points_at(refusal(lambda x: x * len(escape("<")), X), "escape(")
    assert_matches_eager(once, X)


def scaled_by_handle(x, handle):
    return x * len(handle.digest())


def test_a_custom_converter_answers_for_what_its_function_keeps():
    @torch2trt.tensorrt_converter(scaled_by_handle)
    def convert(ctx):
        ctx.method_return._trt = ctx.method_args[0]._trt

    try:
        assert_passes(Net(lambda x, handle: scaled_by_handle(x / 32, handle), handle=hashlib.sha256()))
    finally:
        del torch2trt.CONVERTERS[scaled_by_handle]


def logs(kept):
    print("frame", kept.text.tell(), file=kept.text)
    kept.rows.writerow([1, kept.text.tell()])
    json.dump({"frame": 1}, kept.text)
    np.save(kept.file, np.ones(2))
    logging.getLogger(__name__).debug("%s", kept.cached.cache_info())
    with kept.lock, kept.turns:
        if kept.file and not kept.file.closed:
            kept.file.flush()


def test_objects_that_are_only_written_or_never_change_convert(tmp_path):
    def forward(x, kept):
        logs(kept)
        gain = len(kept.table.getvalue()) * int(kept.pattern.match("2a")[0]) * float(kept.rate) * kept.cached(-2)
        return x * gain * kept.masked.sum()

    with open(tmp_path / "log", "wb") as file:
        kept = types.SimpleNamespace(file=file, text=io.StringIO(), lock=threading.Lock(), turns=threading.Semaphore())
        kept.rows, kept.cached, kept.masked = csv.writer(kept.text), functools.lru_cache(abs), np.ma.ones(2)
        kept.table, kept.pattern, kept.rate = io.BytesIO(b"abc"), re.compile(r"\d"), decimal.Decimal("0.5")
        assert_matches_eager(Net(forward, kept=kept), X)


def test_a_progress_bar_converts_unless_its_count_decides():
    def forward(x, bar):
        bar.update()
        bar.set_description(f"frame {bar.n}")
        return x + 1

    with pytest.importorskip("tqdm").tqdm(file=io.StringIO()) as bar:
        assert_passes(Net(forward, bar=bar))
        assert_points_at(refusal(lambda x: -x if bar.n > 999 else forward(x, bar), X), "bar.n > 999")


def test_verify_finds_opaque_state_too():
    model = Net(lambda x, log: -x if written(log).tell() > 999 else x + 1, log=io.StringIO())
    report = torch2trt.verify(model, convert(lambda x: x + 1, X), [on_device(X)])
    assert not report
    assert "self.log" in str(report)


@pytest.mark.gpu
def test_a_cuda_timer_may_be_logged_but_may_not_decide():
    def milliseconds():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    assert_passes(lambda x: print(f"{milliseconds():.1f} ms") or x + 1)
    assert "elapsed_time" in refusal(lambda x: -x if milliseconds() > 1e6 else x + 1, X)
