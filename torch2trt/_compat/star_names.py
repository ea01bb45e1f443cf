"""What either star import of NVIDIA's torch2trt supplies, besides `torch2trt()` and what needs TensorRT."""

import numpy as np
import torch

from .._ir.converter_context import ConversionContext, get_conversion_context
from .._ir.user_converters import CONVERTERS
from ..dataset import Dataset, ListDataset, TensorBatchDataset
from ..flatten_module import Flatten, Unflatten
from ..flattener import Flattener
from ..misc_utils import (
    torch_device_from_trt,
    torch_device_to_trt,
    torch_dtype_from_trt,
    torch_dtype_to_trt,
    trt_int_dtype,
)
from ..trt_module import TRTModule
from ..version_utils import torch_version, trt_version
from .converter_api import (
    add_missing_trt_tensors,
    add_trt_constant,
    broadcast_trt_tensors,
    check_torch_dtype,
    default_input_names,
    default_output_names,
    get_arg,
    set_layer_precision,
    tensorrt_converter,
    torch_dim_resolve_negative,
    torch_dim_to_trt_axes,
    trt_,
    trt_num_inputs,
    trt_num_outputs,
)
from .size_wrappers import IntWrapper, SizeWrapper, make_int_wrapper, make_size_wrapper, use_shape_wrapping

__all__ = [
    "CONVERTERS",
    "ConversionContext",
    "Dataset",
    "Flatten",
    "Flattener",
    "IntWrapper",
    "ListDataset",
    "SizeWrapper",
    "TRTModule",
    "TensorBatchDataset",
    "Unflatten",
    "add_missing_trt_tensors",
    "add_trt_constant",
    "broadcast_trt_tensors",
    "check_torch_dtype",
    "default_input_names",
    "default_output_names",
    "get_arg",
    "get_conversion_context",
    "make_int_wrapper",
    "make_size_wrapper",
    "np",
    "set_layer_precision",
    "tensorrt_converter",
    "torch",
    "torch_device_from_trt",
    "torch_device_to_trt",
    "torch_dim_resolve_negative",
    "torch_dim_to_trt_axes",
    "torch_dtype_from_trt",
    "torch_dtype_to_trt",
    "torch_version",
    "trt_",
    "trt_int_dtype",
    "trt_num_inputs",
    "trt_num_outputs",
    "trt_version",
    "use_shape_wrapping",
]
