"""What either star import of NVIDIA's torch2trt supplies, besides `torch2trt()` and what needs TensorRT."""

import typing as _typing

import numpy as _numpy
import torch as torch

from .._ir.converter_context import ConversionContext as ConversionContext
from .._ir.converter_context import get_conversion_context as get_conversion_context
from .._ir.user_converters import CONVERTERS as CONVERTERS
from ..dataset import Dataset as Dataset
from ..dataset import ListDataset as ListDataset
from ..dataset import TensorBatchDataset as TensorBatchDataset
from ..flatten_module import Flatten as Flatten
from ..flatten_module import Unflatten as Unflatten
from ..flattener import Flattener as Flattener
from ..misc_utils import torch_device_from_trt as torch_device_from_trt
from ..misc_utils import torch_device_to_trt as torch_device_to_trt
from ..misc_utils import torch_dtype_from_trt as torch_dtype_from_trt
from ..misc_utils import torch_dtype_to_trt as torch_dtype_to_trt
from ..misc_utils import trt_int_dtype as trt_int_dtype
from ..trt_module import TRTModule as TRTModule
from ..version_utils import torch_version as torch_version
from ..version_utils import trt_version as trt_version
from .converter_api import add_missing_trt_tensors as add_missing_trt_tensors
from .converter_api import add_trt_constant as add_trt_constant
from .converter_api import broadcast_trt_tensors as broadcast_trt_tensors
from .converter_api import check_torch_dtype as check_torch_dtype
from .converter_api import default_input_names as default_input_names
from .converter_api import default_output_names as default_output_names
from .converter_api import get_arg as get_arg
from .converter_api import set_layer_precision as set_layer_precision
from .converter_api import tensorrt_converter as tensorrt_converter
from .converter_api import torch_dim_resolve_negative as torch_dim_resolve_negative
from .converter_api import torch_dim_to_trt_axes as torch_dim_to_trt_axes
from .converter_api import trt_ as trt_
from .converter_api import trt_num_inputs as trt_num_inputs
from .converter_api import trt_num_outputs as trt_num_outputs
from .size_wrappers import IntWrapper as IntWrapper
from .size_wrappers import SizeWrapper as SizeWrapper
from .size_wrappers import make_int_wrapper as make_int_wrapper
from .size_wrappers import make_size_wrapper as make_size_wrapper
from .size_wrappers import use_shape_wrapping as use_shape_wrapping

np = _numpy
if not _typing.TYPE_CHECKING:  # a type checker cannot read a computed list, and follows the imports instead
    __all__ = [name for name in dir() if not name.startswith("_")]
