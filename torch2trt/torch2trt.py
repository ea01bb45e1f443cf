"""`torch2trt()`. NVIDIA's package has a submodule of the same name, from which programs import everything."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any, Callable, Mapping, Sequence

from . import _trt
from ._compat import star_names
from ._compat.star_names import *  # noqa: F403
from ._ir.options import KEYWORDS, checked_options
from .dataset import Dataset as Dataset
from .trt_module import TRTModule as TRTModule

_CALIBRATION = ("DatasetCalibrator", "DEFAULT_CALIBRATION_ALGORITHM")
if not TYPE_CHECKING:  # a type checker cannot read a computed list, and follows the imports instead
    __all__ = [*star_names.__all__, *_CALIBRATION, "torch2trt", "trt"]  # noqa: F405


def __getattr__(name: str) -> Any:
    """What needs TensorRT is loaded on first use, so that the package imports without it."""
    if name == "trt":
        return _trt.library()
    if name in _CALIBRATION:
        return getattr(importlib.import_module("torch2trt.dataset_calibrator"), name)
    raise AttributeError(f"torch2trt has no attribute {name!r}")


def torch2trt(
    module: Callable[..., Any],
    inputs: Sequence[Any] | Mapping[str, Any] | Dataset,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    log_level: Any = None,
    fp16_mode: bool = False,
    max_workspace_size: int | None = None,
    strict_type_constraints: bool = False,
    keep_network: bool = True,
    int8_mode: bool = False,
    int8_calib_dataset: Any = None,
    int8_calib_algorithm: Any = None,
    use_onnx: bool = False,
    default_device_type: Any = None,
    dla_core: int = 0,
    gpu_fallback: bool = True,
    device_types: Any = None,
    min_shapes: Any = None,
    max_shapes: Any = None,
    opt_shapes: Any = None,
    onnx_opset: int | None = None,
    max_batch_size: int | None = None,
    avg_timing_iterations: int | None = None,
    *,
    target: str | None = None,
    resize: str = "auto",
    plugins: bool | None = None,
    build_cache: bool = True,
    verify: bool = True,
    int8_calib_cache: Any = None,
    keep_float32: Any = None,
    widen_sums: bool | None = None,
    int8_route: str = "auto",
    workspace_limit: int | None = None,
    optimization_level: int | None = None,
    for_profiling: bool = False,
    **kwargs: Any,
) -> TRTModule:
    """Converts `module`, as called by `module(*inputs)`, to a module that runs a TensorRT engine.

    The result computes what eager PyTorch does, or this raises `ConversionError` with the reason and the line.

    Args:
        inputs: A list of sample arguments, or a dict of them by name. Tensors may be nested in lists, tuples, dicts
            and dataclasses. A `Dataset` also gives the default shapes and calibration data.
        input_names, output_names: The engine's name for each tensor.
        log_level: A `trt.Logger` severity from which TensorRT's messages are printed.
        fp16_mode: Computes in half precision where that is safe. Inputs and outputs keep their dtypes.
        max_workspace_size: The builder's scratch memory in bytes, on TensorRT 8. See `workspace_limit`.
        keep_network: Keeps the network as `.network`, which `torch2trt.reference` needs.
        int8_mode, int8_calib_dataset, int8_calib_algorithm: Quantises products with weights, by ranges from that data.
        use_onnx, onnx_opset: Goes through PyTorch's ONNX exporter, and uses no converter.
        default_device_type, device_types, dla_core, gpu_fallback: Place the model, or submodules, on a DLA.
        min_shapes, opt_shapes, max_shapes: Shapes nested like `inputs`. An axis is dynamic where min and max differ.
        max_batch_size: Lets axis 0 of every input range from 1 to this.
        target: With TensorRT-RTX, the GPU to build for, such as "sm_89". With no GPU the default is "sm_86".
        resize: "auto" uses TensorRT's resize layer where that is exact. "exact-layers" and "plugin" force those
            routes. The result's `routes` says how each resize was built, and why.
        plugins: By default torch2trt's plugins are used if they have been built. False makes an engine that needs no
            library, and True fails if the library is missing.
        build_cache: Keeps kernels' timings and the last engines on disk, and reuses them.
        verify: On a GPU, compares the new engine with eager on a few inputs. One that differs by more than rounding
            explains is built again in a safer way, or else is an error.
        int8_calib_cache: The path of a file that keeps the calibration.
        keep_float32: Submodules, or their names, that fp16_mode and int8_mode leave alone, with their children.
        widen_sums: TensorRT's half kernels also add in half. This runs in float32 or TF32 those products that would
            make the error much more than eager half's. It is the default under fp16_mode on a GPU with TF32, unless
            a probe shows that this TensorRT adds in float32 there.
        int8_route: "calibrator" is TensorRT's own, and "qdq" is Q/DQ layers, from TensorRT 10. "auto" takes the
            calibrator where there is one, and Q/DQ if that cannot build the model.
        workspace_limit: The most scratch memory that a layer may use, in bytes, on every TensorRT.
        optimization_level: From 0, the quickest build, to 5, the longest search for kernels. From TensorRT 8.6.
        for_profiling: From TensorRT 8.6, keeps the submodules of compiled kernels for `profile()`. Such an engine
            launches more slowly in Triton and in other programs that load it bare.
        **kwargs: Shown to custom converters as `ctx.torch2trt_kwargs`.

    Precisions are always obeyed, whatever `strict_type_constraints` says.
    """
    known = {name: value for name, value in locals().items() if name in KEYWORDS}
    options = checked_options(module, inputs, {**known, **kwargs})

    from ._driver.pipeline import convert  # here, so that loading a saved engine does not import the tracer

    return convert(module, inputs, options)
