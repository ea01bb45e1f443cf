"""The `options` of `torch.compile`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping

from ... import _trt
from ..._base.errors import did_you_mean
from ..._driver.arguments import check_routes
from ..._ir.options import KEYWORDS
from ..entrance import options_for

_PASSED_ON = (
    *("fp16_mode", "widen_sums", "resize", "plugins", "build_cache", "verify", "log_level"),
    *("workspace_limit", "max_workspace_size", "optimization_level", "avg_timing_iterations"),
)
_OWN = ("compare_weights", "reference")
_INSTEAD = {
    "shapes": "Use torch.compile's dynamic=True, or torch._dynamo.mark_dynamic.",
    "shape_profiles": "Use dynamic=False, which builds an engine for each shape.",
    "max_batch_size": "Use torch._dynamo.mark_dynamic(x, 0).",
    "keep_float32": "torch.compiler.disable leaves a submodule to PyTorch.",
}


@dataclass(frozen=True)
class Settings:
    keywords: Mapping[str, Any]  # for each conversion
    compare_weights: bool = True
    reference: bool = False  # the evaluator stands in for each engine


def checked_settings(given: Mapping[str, Any], mode: str | None) -> Settings:
    if mode not in (None, "default"):
        raise ValueError(f'The torch2trt backend has no mode {mode!r}. Pass options, such as {{"fp16_mode": True}}.')
    for name, value in given.items():
        if name in KEYWORDS and name not in _PASSED_ON:
            instead = _INSTEAD.get(name, _INSTEAD.get(name.rpartition("_")[2], "Convert the model with torch2trt()."))
            raise ValueError(f"{name} is for a whole model, and torch.compile converts parts of one. {instead}")
        if name not in (*_PASSED_ON, *_OWN):
            raise ValueError(f"The torch2trt backend has no option {name}.{did_you_mean(name, [*_PASSED_ON, *_OWN])}")
        if name in _OWN and not isinstance(value, bool):
            raise ValueError(f"{name} must be True or False, not {value!r}.")
    keywords = {name: value for name, value in given.items() if name in _PASSED_ON}
    settings = Settings(keywords, **{name: given[name] for name in _OWN if name in given})
    check_routes(options_for(None, None, keywords))
    if settings.reference or _trt.has_gpu():
        _trt.resolve_target(None)
        _trt.library()  # a missing TensorRT is an error, and no reason to run in PyTorch
    return settings
