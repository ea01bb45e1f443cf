"""Counts and faults reach the host with each call, also under a CUDA graph."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support import assert_same, convert
from torch2trt._ir.signature import INDEX_OUTPUT, LENGTHS_OUTPUT
from torch2trt.trt_module import engine_of


def positive_picks(x, places):
    picked = x[places]
    return picked[picked > 0]


def with_positives(count):
    return torch.arange(count, count - 8, -1.0, device="cuda")


@pytest.fixture(scope="module")
def converted():
    return convert(positive_picks, torch.arange(8.0) - 3, torch.arange(8))


def test_only_what_python_reads_is_reported(converted):
    assert engine_of(converted).signature.reports(check_int64=False) == [INDEX_OUTPUT, LENGTHS_OUTPUT]
    assert not engine_of(convert(torch.neg, torch.ones(3))).signature.reports(check_int64=True)


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_each_call_has_its_own_count_and_faults(converted, monkeypatch, cuda_graphs):
    monkeypatch.setattr(converted, "cuda_graphs", cuda_graphs)
    x, places = with_positives(0), torch.arange(8, device="cuda")
    for call in range(60):
        x.copy_(with_positives(call % 9))
        assert_same(converted(x, places), positive_picks(x, places), 0)
        if call % 7 == 6:
            places[0] = 8
            with pytest.raises(IndexError, match="out of range"):
                converted(x, places)
            places[0] = 0


@pytest.mark.gpu
def test_threads_do_not_get_each_others_counts(converted):
    def counts(count):
        with torch.cuda.stream(torch.cuda.Stream()):
            inputs = with_positives(count), torch.arange(8, device="cuda")
            return {len(converted(*inputs)) for _ in range(200)}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(counts, range(4))) == [{0}, {1}, {2}, {3}]
