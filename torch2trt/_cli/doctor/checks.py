"""What `doctor` proves of torch2trt's precisions and safeguards with this machine's TensorRT.

Each check returns whether it passed, and details.
"""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any, Callable

import torch
import torch.nn.functional as F
from torch import nn

from ... import _trt, reference, verify
from ..._build import probes
from ..._build.half_sums_probe import ADDS_IN_FLOAT32
from ..._numerics import has_tf32
from ..._runtime import executor_for
from ..._runtime.executor import NoReplay
from ..._trt import quirks
from ...torch2trt import torch2trt
from ...trt_module import TRTModule, engine_of
from .. import machine
from .isolation import Trial

_SHAPE = 1, 16, 32, 32
_BEYOND_HALF = 1e6
_WORST_SUMS = 2  # times eager half's error
_WORST_INT8 = 0.05  # of the result, by RMS. Right engines have about 0.01


def half_precision() -> tuple[bool, str]:
    converted = _in_half()
    if (signature := engine_of(converted).signature) and signature.precision != "half":
        return False, f"The engine fell back to {signature.precision}."
    return _agrees(converted, _noise(*_SHAPE))


def half_sums() -> tuple[bool, str]:
    """The probe is run afresh, and later conversions go by its verdict."""
    adds_in_half = quirks.ADDS_IN_HALF or not probes.renew(ADDS_IN_FLOAT32)
    x, weight = _noise(1, 512, 14, 14).relu(), _noise(64, 512, 3, 3) / 64
    converted = _converted(lambda x: F.conv2d(x, weight), x, fp16_mode=True, widen_sums=adds_in_half)
    exact, in_eager_half = F.conv2d(x, weight), F.conv2d(x.half().float(), weight.half().float()).half().float()
    ratio = float((_call(converted, x) - exact).norm() / (in_eager_half - exact).norm())
    cure = "fp16_mode widens" if has_tf32(x.device) else "widen_sums=True widens"
    how = f"TensorRT adds in half, and {cure} long sums" if adds_in_half else "TensorRT adds in float32"
    return ratio <= _WORST_SUMS, f"{how}: {ratio:.1f} times eager half's error"


def int8(route: str) -> tuple[bool, str]:
    images = _noise(4, *_SHAPE[1:])
    converted = _converted(_block(), images[:1], int8_mode=True, int8_calib_dataset=images, int8_route=route)
    wanted = _block()(images[1:2])
    error = float((_call(converted, images[1:2]) - wanted).norm() / wanted.norm())
    return error <= _WORST_INT8, f"{error:.1%} from eager"


def graph_replay() -> tuple[bool, str]:
    executor, x = executor_for(engine_of(_in_half())), _noise(*_SHAPE)
    for _ in range(3):
        x.copy_(x.flip(1) + 0.5)  # new values at the same address, which a stale result would miss
        try:
            replayed = executor.replayed([x])
        except NoReplay:
            return False, "No CUDA graph could be captured, so calls are enqueued in the plain way."
        if not torch.equal(replayed, executor([x], cuda_graphs=False)):
            return False, "A replay differs from a plain call. Set cuda_graphs to False on converted modules."
    return True, ""


def refusal(value: float, expected: type[Exception]) -> tuple[bool, str]:
    """An ordinary call comes before and after, which neither may be refused."""
    x = _noise(*_SHAPE)
    before = _call(_in_half(), x)
    try:
        _call(_in_half(), _with(value))
    except expected:
        return torch.equal(_call(_in_half(), x), before), ""
    return False, f"An input with {value} raised no {expected.__name__}."


def sample_with(value: float, fp16_mode: bool) -> tuple[bool, str]:
    return _agrees(_converted(_block(), _with(value), fp16_mode=fp16_mode), _with(value))


def by_name() -> dict[str, Trial]:
    has_route = {"calibrator": _trt.has_calibrator(), "qdq": True}
    return {
        "half precision": half_precision,
        "half sums": half_sums,
        **{f"INT8 by int8_route={route!r}": partial(int8, route) for route in has_route if has_route[route]},
        "CUDA graph replay": graph_replay,
        "an unforeseen NaN is an error": partial(refusal, torch.nan, ValueError),
        "NaN in the sample gives eager's NaN": partial(sample_with, torch.nan, fp16_mode=False),
        "an input beyond half's range is an error": partial(refusal, _BEYOND_HALF, OverflowError),
        "a sample beyond half's range gives eager's result": partial(sample_with, _BEYOND_HALF, fp16_mode=True),
    }


def _block() -> nn.Module:
    """The same each time. TensorRT fuses these layers, whose ReLU and pooling then drop NaN."""
    convolution = nn.Conv2d(_SHAPE[1], 16, 3, bias=False).to(machine.device()).requires_grad_(False)
    convolution.weight.copy_(_noise(*convolution.weight.shape) / 8)
    return nn.Sequential(convolution, nn.ReLU(), nn.MaxPool2d(2)).eval()


@lru_cache(maxsize=None)
def _in_half() -> TRTModule:
    """One engine for several checks, converted on ones as many programs do."""
    return _converted(_block(), torch.ones(_SHAPE, device=machine.device()), fp16_mode=True)


def _converted(model: Callable[..., Any], x: torch.Tensor, **options: Any) -> TRTModule:
    """Without the comparison after the build, whose cures would hide what is being tried."""
    return torch2trt(model, [x], build_cache=False, plugins=False, verify=False, **options)


def _call(converted: TRTModule, x: torch.Tensor) -> torch.Tensor:
    result: torch.Tensor = (converted if _trt.has_gpu() else reference(converted))(x)
    return result


def _agrees(converted: TRTModule, x: torch.Tensor) -> tuple[bool, str]:
    report = verify(_block(), converted, [x])
    return bool(report), "" if report else str(report)


def _noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(machine.device())


def _with(value: float) -> torch.Tensor:
    x = _noise(*_SHAPE)
    x[0, 3, 9:11, 20] = value
    return x
