"""A conversion's messages name the function's keywords, and the command's user types options."""

from __future__ import annotations

import re

_OPTIONS = {
    "min_shapes, max_shapes and max_batch_size": "the ranges of --shape and --max-batch-size",
    "min_shapes and max_shapes": "the ranges of --shape",
    "default_device_type and device_types": "--dla and --on-dla",
    "shape_profiles": "--profile",
    "fp16_mode=True": "--fp16",
    "fp16_mode": "--fp16",
    "int8_mode=True": "--int8",
    "int8_mode": "--int8",
    "int8_calib_dataset": "--calibration",
    "int8_tolerance": "--int8-tolerance",
    "use_onnx=True": "--onnx",
    "plugins=True": "--plugins",
    "widen_sums=True": "--widen-sums",
    **{
        f"{name}=False": f"--no-{name.replace('_', '-')}"
        for name in ("plugins", "widen_sums", "verify", "gpu_fallback")
    },
    **{name: f"--{name.replace('_', '-')}" for name in ("keep_float32", "input_names", "output_names", "dla_core")},
}
# Only as a word of a sentence, and not within a name, a path or a call.
_KEYWORD = re.compile(rf"(?<!\S)(?:{'|'.join(_OPTIONS)})(?=[.,]?(?:\s|$))")


def with_options(message: str) -> str:
    """Indented lines may quote the model's code, and stay as they are."""
    lines = message.split("\n")
    return "\n".join(
        line if line[:1] == " " else _KEYWORD.sub(lambda found: _OPTIONS[found[0]], line) for line in lines
    )
