"""Turns the options of `convert` and `check` into the arguments of `torch2trt()`."""

from __future__ import annotations

import argparse
import os
from typing import Any

import torch

from .. import _trt
from .._base.errors import did_you_mean
from . import data, machine, names, samples
from .outcome import Exit, Failure

_PASSED_ON = (
    *("keep_float32", "widen_sums", "resize", "plugins", "target", "verify", "workspace_limit", "optimization_level"),
    *("for_profiling", "max_batch_size", "int8_route", "int8_tolerance", "gpu_fallback", "onnx_opset"),
    *("avg_timing_iterations", "build_cache", "refittable"),
)
_RENAMED = {"fp16": "fp16_mode", "int8": "int8_mode", "onnx": "use_onnx", "calibration_cache": "int8_calib_cache"}
_ALGORITHMS = {"entropy": "ENTROPY_CALIBRATION_2", "minmax": "MINMAX_CALIBRATION"}


def before_the_model(options: argparse.Namespace) -> dict[str, Any]:
    """Making the model may take long, so the files of data are read first."""
    _check_each_has_an_effect(options)
    arguments = samples.for_conversion(options)
    arguments.update({name: getattr(options, name) for name in _PASSED_ON})
    arguments.update({keyword: getattr(options, name) for name, keyword in _RENAMED.items()})
    keys = names.keys_of_inputs(options, arguments["inputs"])
    arguments.update(names.as_arguments(options, keys))
    if options.int8 and (path := options.calibration or options.inputs):
        arguments["int8_calib_dataset"] = data.Calibration(path, options, samples.ports_of(arguments), keys)
    elif options.int8 and options.command == "convert" and not os.path.exists(options.calibration_cache or ""):
        raise Failure("--int8 measures its ranges on real inputs. Give a file or folder of them as --calibration.")
    if options.log_level:
        arguments["log_level"] = _of_tensorrt("Logger", options.log_level.upper())
    if options.calibration_algorithm:
        name = _ALGORITHMS[options.calibration_algorithm]
        is_tensorrts = hasattr(_of_tensorrt(), "CalibrationAlgoType")  # with Q/DQ layers, only its name is read
        found = _of_tensorrt("CalibrationAlgoType", name) if is_tensorrts else argparse.Namespace(name=name)
        arguments["int8_calib_algorithm"] = found
    return arguments


def for_devices(options: argparse.Namespace, model: Any) -> dict[str, Any]:
    if not (options.dla or options.on_dla):
        return {}
    modules = dict(model.named_modules()) if isinstance(model, torch.nn.Module) else {}
    chosen = {**dict.fromkeys(options.on_dla, "DLA"), **dict.fromkeys(options.on_gpu, "GPU")}
    if strangers := [name for name in chosen if name not in modules]:
        raise Failure(f"{options.model} has no submodule {strangers[0]}.{did_you_mean(strangers[0], modules)}")
    return {
        "default_device_type": _of_tensorrt("DeviceType", "DLA" if options.dla else "GPU"),
        "device_types": {modules[name]: _of_tensorrt("DeviceType", kind) for name, kind in chosen.items()},
        "dla_core": options.dla_core,
    }


def _check_each_has_an_effect(options: argparse.Namespace) -> None:
    typed = (name for name, value in vars(options).items() if value not in (None, []) and value is not False)
    given = {f"--{name.replace('_', '-')}" for name in typed}
    given |= {"--no-gpu-fallback"} if not options.gpu_fallback else set()
    needs = {
        "--keep-float32": ["--fp16", "--int8"],
        **{f"--calibration{ending}": ["--int8"] for ending in ("", "-cache", "-algorithm")},
        **{name: ["--dla", "--on-dla"] for name in ("--dla-core", "--on-gpu", "--no-gpu-fallback")},
        "--int8-tolerance": ["--int8"],
        "--onnx-opset": ["--onnx"],
    }
    for name, others in needs.items():
        if name in given and not given.intersection(others):
            raise Failure(f"{name} has no effect without {' or '.join(others)}.")


def _of_tensorrt(*parts: str) -> Any:
    machine.need_tensorrt()
    found = _trt.library()
    for name in parts:
        if not hasattr(found, name):
            raise Failure(f"{_trt.version()} has no {'.'.join(parts)}.", Exit.UNAVAILABLE)
        found = getattr(found, name)
    return found
