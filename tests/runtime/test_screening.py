"""The check of a call's inputs on the GPU."""

import copy
import shutil
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from math import inf, nan
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from support import assert_same, convert, floats
from torch2trt import _trt
from torch2trt._ir.limits import Limit
from torch2trt._runtime import screening
from torch2trt._runtime.input_rules import Rule
from torch2trt._trt import quirks

GPU = torch.device("cuda")
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64]


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs CUDA's assembler")
@pytest.mark.parametrize("dtype", [*DTYPES, torch.uint8])
def test_the_kernel_assembles(dtype, tmp_path):
    (tmp_path / "screen.ptx").write_text(screening.source(dtype))
    subprocess.run(["ptxas", "-arch=sm_87", "screen.ptx", "-o", "screen.cubin"], cwd=tmp_path, check=True)
    assert (tmp_path / "screen.cubin").stat().st_size


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("takes", [(), ("nan",), ("inf",), ("nan", "-inf")])
def test_the_kernel_finds_one_value_anywhere(dtype, takes):
    screen = screening.Screen({1: Rule("x", dtype, Limit(1000.0, takes))}, GPU)
    beyond = 1004 if dtype == torch.bfloat16 else 1001
    values = {1000: True, -1000: True, beyond: False, -beyond: False}
    if dtype.is_floating_point:
        values.update({value: str(value) in takes for value in (nan, inf, -inf)})
    for count in (1, 1025, 3_000_001):
        screen.set_counts([0, count])
        x = torch.full((count + 1,), 2000, dtype=dtype, device="cuda")  # the last is not its to read
        for place in {0, count // 2, count - 1}:
            for value, passes in values.items():
                x[:count], x[place] = 1, value
                screen.reset()
                screen.launch([0, x.data_ptr()], {}, torch.cuda.current_stream().cuda_stream)
                assert screen.passes() == passes


@pytest.mark.gpu
@pytest.mark.parametrize("value", [100, 101, 255])
def test_the_kernel_reads_bytes(value):
    screen = screening.Screen({0: Rule("x", torch.uint8, Limit(100.0))}, GPU)
    x = torch.zeros(1026, dtype=torch.uint8, device="cuda")
    x[1024], x[1025] = value, 200  # the last is not its to read
    screen.set_counts([1025])
    screen.reset()
    screen.launch([x.data_ptr()], {}, torch.cuda.current_stream().cuda_stream)
    assert screen.passes() == (value == 100)


@pytest.mark.gpu
@pytest.mark.parametrize(("least", "most"), [(0, 0), (0, 30521), (-10, 9), (-(2**24), 2**24)])
@pytest.mark.parametrize("count", [1, 1025, 3_000_001])
def test_the_kernel_copies_indices_and_passes_none_out_of_range(least, most, count):
    screen = screening.Screen({0: Rule("x", torch.int64, indices=(least, most), is_narrowed=True)}, GPU)
    screen.set_counts([count])
    first, last = max(least, 1 - 2**24), min(most, 2**24 - 1)  # float32 tells these from their neighbours
    x = torch.randint(first, last + 1, (count,), device="cuda")
    for value, passes in {first: True, last: True, least - 1: False, most + 1: False, 2**32: False}.items():
        x[-1], copied = value, torch.full((count + 1,), 7, dtype=torch.int32, device="cuda")
        screen.reset()
        screen.launch([x.data_ptr()], {0: copied.data_ptr()}, torch.cuda.current_stream().cuda_stream)
        assert screen.passes() == passes
        assert torch.equal(copied[:-1], x.int()) and copied[-1] == 7


@pytest.fixture(scope="module")
def rectifier():
    return convert(F.relu, floats(4, 64), max_batch_size=8)


@pytest.mark.gpu
def test_replayed_calls_are_checked_too(rectifier, monkeypatch):
    monkeypatch.setattr(rectifier, "cuda_graphs", True)
    for batch in (2, 8):
        x = floats(batch, 64).cuda()
        for _ in range(20):
            assert_same(rectifier(x), x.relu(), 0)
        x[-1, -1] = nan
        with pytest.raises(ValueError, match="input_0 holds nan"):
            rectifier(x)
        with pytest.raises(ValueError, match="input_0 holds nan"):
            rectifier(x.t().contiguous().t())


@pytest.mark.gpu
def test_a_new_thread_can_be_the_first_to_call(rectifier):
    x = floats(4, 64).cuda()
    rectifier(x)
    with ThreadPoolExecutor(1) as pool:
        assert_same(pool.submit(rectifier, x).result(), x.relu(), 0)


@pytest.mark.gpu
def test_the_check_sees_what_earlier_work_on_the_stream_writes(rectifier):
    failures = []

    def call():
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.ones(4, 64, device="cuda")
            torch.cuda._sleep(10**9)
            x.fill_(nan)
            with pytest.raises(ValueError) as caught:
                rectifier(x)
            failures.append(str(caught.value))

    thread = threading.Thread(target=call)
    thread.start()
    thread.join()
    assert "holds nan" in failures[0]


@pytest.mark.gpu
def test_a_call_does_not_wait_for_its_engine(rectifier, monkeypatch):
    x = floats(4, 64).cuda()
    rectifier(x)
    enqueue = rectifier._executor._context.enqueue
    monkeypatch.setattr(rectifier, "cuda_graphs", False)
    monkeypatch.setattr(rectifier._executor._context, "enqueue", lambda *a: [enqueue(*a), torch.cuda._sleep(10**9)])
    rectifier(x)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


@pytest.mark.gpu
def test_a_callers_own_graph_fails_an_assertion():
    program = """
        import torch, torch2trt
        x = torch.ones(4096, device="cuda")
        converted = torch2trt.torch2trt(torch.relu, [x], input_names=["depth"], build_cache=False)
        converted(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = converted(x)
        x.fill_(3)
        graph.replay()
        print("replayed", y[0].item(), flush=True)
        x.fill_(float("nan"))
        graph.replay()
        print("silent", y[0].item())
    """
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(program)], cwd=root, capture_output=True, text=True)
    assert "replayed 3.0" in done.stdout and "silent" not in done.stdout
    assert done.stderr.count("torch2trt: every value of depth is finite") == 1


@pytest.mark.gpu
def test_the_detour_from_the_default_stream_keeps_the_order(rectifier, monkeypatch):
    monkeypatch.setattr(quirks, "WAITS_ON_THE_DEFAULT_STREAM", True)
    rectifier = copy.deepcopy(rectifier)  # a context reads the quirk when it is made
    rectifier.cuda_graphs = False
    x = torch.zeros(4, 64, device="cuda")
    unchecked = convert(torch.neg, x)
    for module, sign in ((rectifier, 1), (unchecked, -1)):
        torch.cuda._sleep(10**8)
        assert_same(module(x.add_(1)) * 2, x * 2 * sign, 0)


@pytest.mark.gpu
@pytest.mark.skipif(_trt.has_int64(), reason="this TensorRT takes int64 as it is")
def test_int64_inputs_are_checked_beside_the_engine():
    n, x = torch.zeros(3, 700, dtype=torch.int64, device="cuda"), torch.ones(3, 700, device="cuda")
    converted = convert(lambda x, n: torch.where(n > 0, x, -x), x, n)
    for value in (5, 2**31 - 1, -(2**31), 2**31, -(2**31) - 1, 2**32, -(2**63), 7):
        n[2, -1] = value
        for given in [n] * 6 + [n.t().contiguous().t(), n[2:].expand(3, -1)]:
            if -(2**31) <= value < 2**31:
                assert_same(converted(x, given), torch.where(given > 0, x, -x), 0)
            else:
                with pytest.raises(OverflowError, match=f"input_1 holds {value}"):
                    converted(x, given)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = converted(x, n)
    n.fill_(1)
    converted(x, -n)  # it must not be given the graph's memory
    graph.replay()
    assert_same(y, x, 0)
    for mode in (torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream()), torch.no_grad()):
        torch.cuda.synchronize()
        with mode:
            assert_same(converted(x, n - 1), -x, 0)
