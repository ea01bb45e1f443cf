"""`torch2trt()`. NVIDIA's package has a submodule of the same name, from which programs import everything."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any, Callable, Mapping, Sequence

from . import _trt
from ._base.errors import UnsupportedOpError
from ._compat import star_names
from ._compat.star_names import *  # noqa: F403
from ._ir.options import KEYWORDS
from ._tools.entrance import options_for
from .dataset import Dataset as Dataset
from .trt_module import TRTModule as TRTModule
from .trt_module import module_of

if TYPE_CHECKING:
    from torch.export import ExportedProgram

_IN_PARTS = 'To run the rest in engines and leave this to PyTorch, use torch.compile(model, backend="torch2trt").'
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
    module: Callable[..., Any] | ExportedProgram,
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
    int8_tolerance: float | None = None,
    workspace_limit: int | None = None,
    optimization_level: int | None = None,
    for_profiling: bool = False,
    shape_profiles: Sequence[Any] | None = None,
    refittable: bool = False,
    **kwargs: Any,
) -> TRTModule:
    """Converts `module`, as called by `module(*inputs)`, to a module that runs a TensorRT engine.

    The result computes what eager PyTorch does, or this raises `ConversionError` with the reason and the line.

    Args:
        module: An `nn.Module` in eval mode and on the GPU, or a plain function. It may be TorchScript, or an
            `ExportedProgram`. It is run a few times, and left as it was.
        inputs: A list of sample arguments, or a dict of them by name. Tensors may be nested in lists, tuples, dicts
            and dataclasses. A `Dataset` also gives the default shapes and calibration data.
        input_names: The engine's name for each input tensor. The default is its keyword, or `input_0` and so on.
            A name that is the dict key or field of just one tensor goes to that tensor. The others go in turn, and a
            dict's tensors are in the order of their sorted keys.
        output_names: The same for the outputs. The default is `output_0` and so on.
        log_level: A `trt.Logger` severity from which TensorRT's messages are printed.
        fp16_mode: Computes in half precision where that is safe. Inputs and outputs keep their dtypes.
        max_workspace_size: The builder's scratch memory in bytes, on TensorRT 8 only. See `workspace_limit`.
        strict_type_constraints: Has no effect, since precisions are always obeyed.
        keep_network: Keeps the network as `.network`, which `torch2trt.reference` needs.
        int8_mode: Quantises convolutions and linear layers to INT8.
        int8_calib_dataset: The inputs on which INT8's ranges are measured, by default `inputs`. It is anything with
            a length and items by number, such as a list or one stacked tensor. An item is a call's arguments or a
            bare tensor, with or without the batch axis.
        int8_calib_algorithm: A `trt.CalibrationAlgoType`. The default is `ENTROPY_CALIBRATION_2`. With Q/DQ layers,
            `MINMAX_CALIBRATION` clips no value, and the others all take the least squared error.
        use_onnx: Goes through PyTorch's ONNX exporter, and uses no converter.
        default_device_type: `trt.DeviceType.DLA` places every layer on a Jetson's DLA. It needs fixed shapes.
        dla_core: Which DLA to use.
        gpu_fallback: False fails the build if a layer cannot run on the DLA.
        device_types: A dict from submodules to device types. The innermost submodule decides.
        min_shapes: The least shape of each input, nested like `inputs`. The default is the sample's.
        max_shapes: The greatest shapes. An axis is dynamic where these differ from `min_shapes`.
        opt_shapes: The shapes to tune for. The default is the sample's.
        onnx_opset: The opset for `use_onnx`.
        max_batch_size: Lets axis 0 of every input range from 1 to this. Beside it, `min_shapes` and `max_shapes`
            must give that same range, or vary only other axes.
        avg_timing_iterations: How often the builder times each kernel.
        target: With TensorRT-RTX, the GPU to build for, such as `"sm_89"`. With no GPU the default is `"sm_86"`.
        resize: `"auto"` uses TensorRT's resize layer where that is exact. `"exact-layers"` builds each resize from
            simpler layers, and `"plugin"` with our kernel. The result's `routes` says how each was built, and why.
        plugins: By default torch2trt's plugins take the large operations that they speed up, and their library is
            built when it is first needed. False makes an engine that needs no library. True uses them at any size,
            and fails if the library cannot be had.
        build_cache: Keeps kernels' timings and the last engines on disk, and reuses them.
        verify: On a GPU, compares the new engine with eager on a few inputs. One that differs by more than rounding
            explains is built again in a safer way, or else is an error.
        int8_calib_cache: The path of a file that keeps the calibration. If it exists, no data is needed.
        keep_float32: Submodules that `fp16_mode` and `int8_mode` leave alone, with their children. Give the modules,
            or their names in `named_modules()`. `""` is the whole model.
        widen_sums: TensorRT's half kernels also add in half. This adds in float32 those products that would
            make the error much more than eager half's. It is the default under `fp16_mode` on a GPU with TF32,
            unless a test shows that this TensorRT adds in float32 there.
        int8_route: `"qdq"` is Q/DQ layers, and `"calibrator"` is TensorRT's own, before version 11. `"auto"` takes
            Q/DQ, unless a DLA, `use_onnx`, a calibrator's cache or a failed build needs the calibrator.
        int8_tolerance: The RMS error to aim for with Q/DQ layers, as a share of a result's largest value. Up to two
            thirds of the work stays in floats to meet it, by an estimate. The default is 0.004, and 1 is the fastest.
        workspace_limit: The most scratch memory that a layer may use, in bytes. By default TensorRT may take all of
            the GPU's memory.
        optimization_level: From 0, the quickest build, to 5, the longest search for kernels. From TensorRT 8.6.
        for_profiling: From TensorRT 8.6, keeps the submodules of compiled kernels for `profile()`. Such an engine
            launches more slowly in Triton and in other programs that load it bare.
        shape_profiles: Several shapes or ranges, each with kernels of its own, in place of `min_shapes` and its kin.
            Each is shapes nested like `inputs`, or a dict of `min_shapes`, `max_shapes` and optionally `opt_shapes`,
            by default the greatest. A call takes the first that fits.
        refittable: Lets `torch2trt.refit` give the engine other weights without a build. It may run more slowly. Not
            with INT8, a DLA, `use_onnx` or `shape_profiles`.
        **kwargs: Shown to custom converters as `ctx.torch2trt_kwargs`.

    Returns:
        A `TRTModule`, which is called as `module` is.

    Raises:
        UnsupportedOpError: The model does something that an engine cannot reproduce.
        BuildError: TensorRT cannot build the network.
        ConversionError: The base of both. It is also raised if the model fails in eager, or no engine agrees with it.

    Example:
        >>> model = nn.Sequential(nn.Conv2d(3, 21, 1), nn.Upsample(scale_factor=8, mode="bilinear")).eval().cuda()
        >>> x = torch.rand(1, 3, 32, 32).cuda()
        >>> converted = torch2trt.torch2trt(model, [x], max_batch_size=4)
        >>> converted.save("model.pth")
    """
    known = {name: value for name, value in locals().items() if name in KEYWORDS}
    options = options_for(module, inputs, {**known, **kwargs})

    from ._driver.pipeline import convert

    try:
        return module_of(convert(module, inputs, options))
    except UnsupportedOpError as error:
        error.args = (f"{error}\n\n{_IN_PARTS}",)
        raise
