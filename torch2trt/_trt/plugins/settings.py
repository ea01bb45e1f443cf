"""Each plugin's settings, in the order in which plugins/wrappers/ stores them."""

from __future__ import annotations

import struct
from dataclasses import dataclass, fields
from typing import ClassVar

VERSION = "1"
FILTERS = ("nearest", "nearest-exact", "linear", "cubic", "area", "antialiased linear", "antialiased cubic")
ACTIVATIONS = ("", "relu", "relu6", "leaky_relu", "sigmoid", "silu", "hardsigmoid", "hardswish", "gelu", "tanh gelu")
MOST_SOURCES, LONGEST_WINDOW, MOST_DEPTH = 8, 16, 128
NO_SOFTMAX, SOFTMAX, LOG_SOFTMAX = range(3)
NO_LABELS, INTEGER_LABELS, FLOAT_LABELS = range(3)


@dataclass(frozen=True)
class Settings:
    name: ClassVar[str]

    @property
    def half_results(self) -> int:
        """How many of the outputs are half. They come first."""
        raise NotImplementedError


@dataclass(frozen=True)
class OfOneType(Settings):
    gives_values: ClassVar[bool] = False
    is_half: bool

    @property
    def half_results(self) -> int:
        return int(self.is_half and self.gives_values)


@dataclass(frozen=True)
class Resize(OfOneType):
    """The sizes are read only if no second input gives them. A step of 0 follows from the lengths."""

    name = "Torch2trtResize"
    gives_values = True
    filter: int
    aligns_corners: bool
    depth: int
    height: int
    width: int
    depth_step: float
    height_step: float
    width_step: float


@dataclass(frozen=True)
class ResizeArgmax(Resize):
    name = "Torch2trtResizeArgmax"
    gives_values = False
    largest: bool = True
    rounds_scores: bool = False
    softmax: int = NO_SOFTMAX
    rounds_softmax: bool = False
    keeps_axis: bool = False


@dataclass(frozen=True)
class Argmax(OfOneType):
    name = "Torch2trtArgmax"
    axis: int
    largest: bool
    keeps_axis: bool


@dataclass(frozen=True)
class TopK(OfOneType):
    name = "Torch2trtTopK"
    gives_values = True
    k: int
    largest: bool


@dataclass(frozen=True)
class Nms(OfOneType):
    """Its inputs are the boxes and the scores, and then the labels and the count of real rows, where it has them."""

    name = "Torch2trtNms"
    threshold: float
    rounds: bool  # whether eager's boxes are half
    labels: int = NO_LABELS
    most_shifted: int = 0  # up to this many boxes, `batched_nms` shifts the classes apart. Beyond, it takes each alone
    is_counted: bool = False


@dataclass(frozen=True)
class Layer(Settings):
    """Its tensors have their channels last. An *image* is NCHW to TensorRT, and is kept that way in memory."""

    inputs: int = 2
    images: int = 0  # a bit for each input
    floats: int = 0  # likewise. The others are half
    gives_image: bool = False
    gives_half: bool = True
    gives_float: bool = False

    @property
    def half_results(self) -> int:
        return int(self.gives_half)


@dataclass(frozen=True)
class Convolving(Layer):
    """Its last input has the weights, with two halves in each float32, and then the bias."""

    vertical_length: int = 1
    vertical_stride: int = 1
    vertical_padding: int = 0
    vertical_dilation: int = 1
    horizontal_length: int = 1
    horizontal_stride: int = 1
    horizontal_padding: int = 0
    horizontal_dilation: int = 1
    activation: int = 0
    slope: float = 0.0
    gain: float = 1.0  # of a scaled curve


@dataclass(frozen=True)
class Product(Convolving):
    """Its inputs are the sources, which it joins; any shortcut; and the weights with the bias."""

    name = "Torch2trtProduct"
    channels: int = 8
    first_channel: int = 0  # of a lone source
    is_planar: bool = False  # the source is NCHW in memory too, as a model's input is
    enlargement: int = 1  # the window and stride of a transposed convolution
    has_shortcut: bool = False
    shortcut_channel: int = 0
    adds_last: bool = False  # after the activation


@dataclass(frozen=True)
class Depthwise(Convolving):
    """Its inputs are the image, and the weights with the bias."""

    name = "Torch2trtDepthwise"


@dataclass(frozen=True)
class LayerNorm(Layer):
    """Its inputs are the rows, and the weights with the bias."""

    name = "Torch2trtLayerNorm"
    epsilon: float = 0.0


@dataclass(frozen=True)
class Attention(Layer):
    """Its inputs have the queries, the keys and the values among their channels. A fourth is a bias of the scores."""

    name = "Torch2trtAttention"
    inputs: int = 3
    heads: int = 1
    depth: int = 8
    value_depth: int = 8
    query_channel: int = 0
    key_channel: int = 0
    value_channel: int = 0
    scale: float = 1.0
    zeroes_empty_rows: bool = False


KINDS: dict[str, type[Settings]] = {
    kind.name: kind for kind in (Resize, ResizeArgmax, Argmax, TopK, Nms, Product, Depthwise, LayerNorm, Attention)
}


def number_codes(kind: type[Settings]) -> dict[str, str]:
    """Each setting's code in `struct` and numpy."""
    return {field.name: "f" if field.type == "float" else "i" for field in fields(kind)}


def deserialised(name: str, data: bytes) -> Settings:
    return KINDS[name](*struct.unpack("<4x" + "".join(number_codes(KINDS[name]).values()), data))
