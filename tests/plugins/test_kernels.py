"""The plugins' kernels against eager CUDA, at odd and empty sizes, on ties, NaN, infinities and signed zeros."""

import itertools
import os
import random
import subprocess
from dataclasses import replace
from math import inf, nan
from pathlib import Path

import pytest
import torch

from support import DEVICE
from support import kernel_library as kernels
from support.boxes import clustered, hard_cases, scattered, spoiled
from torch2trt._trt.plugins import specification
from torch2trt._trt.plugins.settings import (
    FILTERS,
    FLOAT_LABELS,
    INTEGER_LABELS,
    LOG_SOFTMAX,
    NO_LABELS,
    NO_SOFTMAX,
    SOFTMAX,
    Argmax,
    Nms,
    Resize,
    ResizeArgmax,
    TopK,
)
from torch2trt.plugins import _compile

OLDEST = "75"  # the oldest that every nvcc knows. It takes the same branches as Xavier's sm_72.
HEADERS = [Path(folder) for folder in os.environ.get("TENSORRT_HEADERS", "").split(":") if folder]
SPECIAL = torch.tensor([nan, -nan, inf, -inf, -inf, 0.0, -0.0, 6e-8, 65504.0])
THRESHOLDS = 0.0, 0.7, 0.6, 1.0, -0.1, 0.1
LINEAR = FILTERS.index("linear")
both_types = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)


@pytest.fixture(autouse=True)
def nvcc():
    try:
        return _compile.find_nvcc()
    except _compile.CompileError as error:
        pytest.skip(str(error))


@pytest.fixture(params=["own", OLDEST])
def library(request):
    """This GPU compiles the PTX of an older one for itself."""
    return kernels.library("".join(map(str, torch.cuda.get_device_capability())) if request.param == "own" else OLDEST)


@pytest.mark.parametrize("architecture", [OLDEST, "87", "110"])
def test_the_kernels_compile_and_link_neither_torch_nor_python(architecture, nvcc):
    if f"compute_{architecture}" not in subprocess.check_output([nvcc, "--list-gpu-arch"], text=True):
        pytest.skip(f"this nvcc is too old for sm_{architecture}")
    needed = subprocess.check_output(["ldd", kernels.compiled(architecture)], text=True)
    assert "libc.so" in needed
    assert not any(name in needed for name in ("libtorch", "libc10", "libpython", "libcudart"))


@pytest.mark.parametrize("include", HEADERS, ids=str)
def test_the_wrappers_compile(include, tmp_path):
    _compile.compile_library(_compile.WRAPPERS, tmp_path / "ops.so", [OLDEST], _compile.header_flags(include))
    assert b"Torch2trtResizeArgmax" in (tmp_path / "ops.so").read_bytes()


def samples(shape, dtype):
    """Plain noise, near-ties, ties, and ever more special values."""
    noise = torch.randn(shape)
    special = SPECIAL[torch.randint(len(SPECIAL), shape)]
    rough = [torch.where(torch.rand(shape) < share, special, noise.round()) for share in (0, 0.01, 0.7)]
    return [x.to("cuda", dtype) for x in (noise, 1 + noise * 8 * torch.finfo(dtype).eps, *rough)]


def assert_as_specified(library, settings, inputs, tolerance=0):
    for x, labels_dtype in zip(inputs, itertools.cycle([torch.int64, torch.int32])):
        for got, want in zip(kernels.run(library, settings, x, labels_dtype), specification.results(settings, x)):
            is_same = torch.isclose(got, want.to(got.dtype), tolerance, tolerance, equal_nan=True)
            assert got.shape == want.shape
            assert is_same.all(), f"{int((~is_same).sum())} of {got.numel()} differ: {settings} of {tuple(x.shape)}"


def random_resize(rng, dtype, name, rank):
    """Settings, and the input's lengths."""
    source = [rng.choice([1, 2, 3, 7, 16, 33]) for _ in range(rank)]
    factors = [rng.choice([0.3, 0.7, 1, 1.01, 1.7, 2, 3.3, 4, 8 if rank < 3 else 2]) for _ in range(rank)]
    size = [max(int(length * factor), 1) for length, factor in zip(source, factors)]
    is_aligned = name not in ("nearest", "nearest-exact", "area") and rng.random() < 0.4
    by_factor = not is_aligned and name != "area" and rng.random() < 0.5
    steps = [1 / factor if by_factor and length * factor >= 1 else 0 for length, factor in zip(source, factors)]
    absent = [0] * (3 - rank)
    return Resize(dtype == torch.float16, FILTERS.index(name), is_aligned, *absent, *size, *absent, *steps), source


def forms(names):
    return [(name, rank) for name in names for rank in ([2] if "cubic" in name or " " in name else [1, 2, 3])]


def assert_suppresses_as_specified(library, settings, *operands):
    got, want = kernels.suppress(library, settings, *operands), specification.survivors(settings, *operands)
    assert all(map(torch.equal, got, want)), f"{int(got[1])} of {len(got[0])} survive, for {int(want[1])}: {settings}"
    return got[0][: got[1]].long()


@pytest.mark.gpu
@both_types
class TestNmsOnAGpu:
    @pytest.mark.parametrize("count", [1, 33, 1000, 2049])
    def test_torchvisions_results(self, library, dtype, count):
        ops, is_half = pytest.importorskip("torchvision.ops"), dtype == torch.float16
        cases, differing = [*((case, 0.5) for case in hard_cases(count)), *zip(hard_cases(count), THRESHOLDS)], []
        for number, (case, threshold) in enumerate(cases):
            boxes, scores = (x.to(DEVICE, dtype) for x in case)
            labels, plain = torch.randint(80, (count,)).to(DEVICE), Nms(is_half, threshold, is_half)
            shifting = replace(plain, labels=INTEGER_LABELS, most_shifted=count)
            for settings, want in [
                (plain, ops.nms(boxes, scores, threshold)),
                (shifting, ops.batched_nms(boxes, scores, labels, threshold)),
            ]:
                got = assert_suppresses_as_specified(library, settings, boxes, scores, labels.int())
                differing += [(number, settings.labels, len(got), len(want))] * (not torch.equal(got, want))
        assert differing == []

    def test_counts_and_labels(self, library, dtype):
        rng = random.Random(0)
        for rows, count in [(0, 0), (70, 0), (70, -1), (70, 99), (300, 64), (1100, 1025), (40000, 257)]:
            for kind, most_shifted in [(NO_LABELS, 0), *itertools.product([INTEGER_LABELS, FLOAT_LABELS], [0, 257])]:
                is_half = dtype == torch.float16
                settings = Nms(is_half, 0.4, is_half or rng.random() < 0.3, kind, most_shifted, is_counted=True)
                boxes, labels = clustered(rows).half(), torch.randint(-2, 3, (rows,), dtype=torch.int32)
                boxes[max(count, 0) :] = spoiled(boxes[max(count, 0) :].float(), 0.5)
                operands = [x.to(DEVICE, dtype) for x in (boxes, torch.rand(rows))]
                operands += [labels.to(DEVICE, dtype if kind == FLOAT_LABELS else None)] * bool(kind)
                assert_suppresses_as_specified(library, settings, *operands, labels.new_tensor([count]).to(DEVICE))

    @pytest.mark.parametrize("count", [8400, 9217, 19000])
    def test_many_boxes(self, library, dtype, count):
        """The kernel takes 9,216 at a time."""
        is_half, labels = dtype == torch.float16, torch.randint(80, (count,), dtype=torch.int32).to(DEVICE)
        for boxes, classes in [(scattered(count), 1), (clustered(count), 80)]:
            operands = boxes.to(DEVICE, dtype), torch.rand(count).to(DEVICE, dtype), labels % classes
            assert_suppresses_as_specified(library, Nms(is_half, 0.5, is_half, INTEGER_LABELS, 10000), *operands)


@pytest.mark.gpu
@both_types
class TestOnAGpu:
    @pytest.mark.parametrize(("name", "rank"), forms(FILTERS))
    def test_resize(self, library, dtype, name, rank):
        rng = random.Random(rank)
        tolerance = 0 if name in FILTERS[:4] else 1e-5 if dtype == torch.float32 else 1e-3
        for _ in range(12):
            settings, source = random_resize(rng, dtype, name, rank)
            inputs = [x.clamp(-9, 9).where(x.isfinite(), x) for x in samples((2, 3, *source), dtype)]
            assert_as_specified(library, settings, inputs, tolerance)

    @pytest.mark.parametrize("name", FILTERS[-2:])
    def test_antialiased_shrinking(self, library, dtype, name):
        """Rows of one run and of several. Eager refuses far larger windows."""
        is_half = dtype == torch.float16
        for source, size in [
            ((108, 1920), (22, 224)),
            ((9, 1030), (31, 515)),
            ((5, 5001), (1, 241)),
            ((250, 9), (20, 2)),
            ((14, 15), (1, 1)),
        ]:
            for is_aligned in (False, True):
                settings = Resize(is_half, FILTERS.index(name), is_aligned, 0, *size, 0, 0, 0)
                inputs = samples((2, 3, *source), dtype)[:3]
                assert_as_specified(library, settings, inputs, 1e-3 if is_half else 1e-5)

    @pytest.mark.parametrize(("name", "rank"), forms(FILTERS[:4]))
    def test_resize_argmax(self, library, dtype, name, rank):
        rng = random.Random(rank)
        for _ in range(40 if (name, rank) == ("linear", 2) else 8):
            resize, source = random_resize(rng, dtype, name, rank)
            rounds = resize.is_half and rng.random() < 0.7
            settings = ResizeArgmax(**vars(resize), largest=rng.random() < 0.7, rounds_scores=rounds)
            shape = rng.randint(1, 3), rng.choice([1, 2, 9, 21, 70]), *source
            assert_as_specified(library, settings, samples(shape, dtype))

    @pytest.mark.parametrize("softmax", [NO_SOFTMAX, SOFTMAX, LOG_SOFTMAX])
    def test_labels_of_large_enlargements(self, library, dtype, softmax):
        is_half = dtype == torch.float16
        for source, size in [
            ((33, 65), (513, 1025)),
            ((64, 97), (256, 700)),
            ((150, 9), (301, 999)),
            ((90, 9), (7, 99)),
        ]:
            for is_aligned, rounds in itertools.product([False, True], {False, is_half}):
                settings = ResizeArgmax(is_half, LINEAR, is_aligned, 0, *size, 0, 0, 0, True, rounds, softmax, rounds)
                inputs = samples((2, 19, *source), dtype)
                assert_as_specified(library, settings, [*inputs, inputs[0] * torch.finfo(dtype).eps * 8])

    def test_more_classes_than_16_bits_count(self, library, dtype):
        x = torch.zeros(1, 70000, 2, 2, dtype=dtype, device="cuda")
        x[0, 69999, 0, 0] = 1
        is_half = dtype == torch.float16
        assert_as_specified(library, ResizeArgmax(is_half, LINEAR, False, 0, 5, 5, 0, 0, 0, True, is_half), [x])

    def test_argmax(self, library, dtype):
        shapes = [(1,), (1000003,), (3, 50257), (2, 40000, 3), (8401, 81), (2, 21, 33, 65), (700, 37), (5, 1, 7)]
        shapes += [(1 << 20,), (9000, 128), (3, 21, 20000), (70, 270000)]  # read four at a time
        for shape in shapes:
            inputs = [*samples(shape, dtype), torch.full(shape, -inf, dtype=dtype, device="cuda")]
            for axis, largest in itertools.product(range(len(shape)), [False, True]):
                assert_as_specified(library, Argmax(dtype == torch.float16, axis, largest, False), inputs)

    def test_topk(self, library, dtype):
        rng = random.Random(0)
        shapes = [
            (1, 1),
            (3, 2),
            (999, 81),
            (9, 256),
            (9, 257),
            (5, 1000),
            (1100, 1001),
            (2, 4097),
            (2, 16384),
            (3, 16385),
            (1, 300001),
        ]
        for shape in shapes:
            inputs = samples(shape, dtype)
            for k in sorted({min(k, shape[1]) for k in (0, 1, 5, 300, 1024, 1025, shape[1])}):
                assert_as_specified(library, TopK(dtype == torch.float16, k, rng.random() < 0.5), inputs[::2])

    def test_empty_tensors(self, library, dtype):
        is_half = dtype == torch.float16
        resize = Resize(is_half, LINEAR, False, 0, 9, 9, 0, 0, 0)
        for settings, shape, wanted in [
            (resize, (0, 3, 4, 4), (0, 3, 9, 9)),
            (replace(resize, height=0), (1, 3, 4, 4), (1, 3, 0, 9)),
            (ResizeArgmax(**vars(resize)), (0, 3, 4, 4), (0, 9, 9)),
            (Argmax(is_half, 1, True, False), (0, 5), (0,)),
            (Argmax(is_half, 0, True, False), (5, 0), (0,)),
            (TopK(is_half, 2, True), (0, 5), (0, 2)),
            (TopK(is_half, 0, True), (3, 0), (3, 0)),
        ]:
            assert kernels.run(library, settings, torch.empty(shape, dtype=dtype, device="cuda"))[0].shape == wanted
        torch.cuda.synchronize()
