"""TensorRT's faults and oddities: for each, the versions that get its workaround, and the evidence.

A quirk is true where its workaround applies: `if quirks.ABS_GIVES_MINUS_ZERO: ...`. Where no plainer form was ever
written, a comment names the quirk. Only 8.5 has run on a GPU, and TensorRT-RTX has only built engines. So narrow a
row's versions only once the others have been shown free of the fault. What a version has or lacks is not a quirk,
and is found by attribute in `_trt`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, NamedTuple

from .. import _trt


class Versions(NamedTuple):
    text: str
    include_this: Callable[[], bool]


@dataclass(frozen=True)
class Quirk:
    evidence: str
    workaround: str
    versions: Versions | None = None  # all, unless it has been narrowed

    def __bool__(self) -> bool:
        return self.versions is None or self.versions.include_this()


_EIGHT = Versions("8.5 and 8.6", lambda: not _trt.has_strong_typing())
_WEAKLY_TYPED = Versions("8.5, 8.6, and 10 when weakly typed", lambda: not _trt.is_strongly_typed())
_FROM_TEN = Versions("10 and later, and RTX", lambda: _trt.has_int64())

# Wrong values.
ABS_GIVES_MINUS_ZERO = Quirk(
    "8.5's graph compiler gives -0 for ABS of 0.",
    "Where the sign may matter, 0 is selected.",
)
ADDS_IN_HALF = Quirk(
    "8.5 adds half products in float32 only in a first convolution, or one with a GELU.",
    "Sums that reach the results are widened. On other versions a probe decides.",
    _EIGHT,
)
CLIPS_LEVELS_BESIDE_QDQ = Quirk(
    "8.5 moves a Q layer ahead of a CLIP activation, whose bounds then apply to the levels and not to the values.",
    "A network with Q/DQ layers clips by a ReLU and saturation, or else by a maximum and a minimum.",
)
CONFUSES_NAN_WITH_NUMBERS = Quirk(
    "8.5's graph compiler takes a constant NaN for another number that meets the same tensor, as in x * 2 and x * nan.",
    "A model's constant NaN passes through a pooling layer, which the compiler cannot see through.",
)
FLOOR_DIVIDES_IN_FLOAT32 = Quirk(
    "8.5's graph compiler does an integer FLOOR_DIV in float32.",
    "Integers are divided by DIV, with a correction.",
)
GRID_SAMPLES_UNLIKE_TORCH = Quirk(
    "8.5's IGridSampleLayer pads with zeros and reflects unlike torch.",
    "Sampling is done by gathers.",
)
IGNORES_PINS_AT_REGION_EDGES = Quirk(
    "8.5 makes the edges of a compiled region all half or all float32, whichever is faster.",
    "An algorithm selector keeps them in float32 wherever a float32 tensor may be among them.",
    _WEAKLY_TYPED,
)
LOSES_UNIFORM_INFINITIES = Quirk(
    "8.5's graph compiler turns a uniform infinity into 1e38, even one that it has to compute.",
    "The constant passes through a pooling layer, which the compiler cannot see through.",
)
MISCOUNTS_CAST_BOOLS = Quirk(
    "Through a cast, 8.5's graph compiler miscounts x[:, None] < x[None].",
    "Bools become numbers by selection.",
)
MISLAYS_DYNAMIC_VIEWS = Quirk(
    "Where a dynamic concatenation ends a compiled region, 8.5 writes its parts whole, one after another. Where a "
    "dynamic slice of a fixed axis does, it is wrong or aborts the process.",
    "An identity layer follows the concatenation, and the slice becomes a gather.",
)
MISREPORTS_HALF_IN_LOOPS = Quirk(
    "8.5 reports what enters or leaves a half loop as float32, and so too the loop's constants and products.",
    "What enters or leaves is cast, and counts as of its source's type. One with no cast to float32 is all pinned.",
    _WEAKLY_TYPED,
)
MISSHAPES_PADDED_TENSORS = Quirk(
    "8.5 pads dynamic tensors to a few fixed shapes, and then gets some reshapes wrong.",
    "FASTER_DYNAMIC_SHAPES_0805 is set wherever it exists. From 8.6 that is the default.",
)
REDUCES_INT32_IN_FLOAT32 = Quirk(
    "8.5 reduces int32 by way of float32, which rounds beyond 2**24.",
    "Such integers are reduced digit by digit.",
)
SIGMOID_UNDERFLOWS_EARLY = Quirk(
    "8.5 gives 0 for the sigmoid of anything below -17.",
    "Before a logarithm or a division, the sigmoid is spelled out.",
)
SKIPS_COMPILED_WEIGHTS_IN_A_REFIT = Quirk(
    "8.5's refitter lists constants that the graph compiler has folded, reports success and leaves them as they were. "
    "It also left a gather's indices wrong with no warning, and that engine did not load once it was saved.",
    "In a refittable engine, linear layers are convolutions, and other weights pass through a pooling layer. No "
    "other constant may change. The engine is saved and loaded before it is compared.",
    _EIGHT,
)
SKIPS_ROUND_TRIPS_THROUGH_HALF = Quirk(
    "8.5's graph compiler drops a cast to half that a cast back to float32 follows.",
    "Where that rounding decides a whole number, or may overflow, it is done by arithmetic.",
)
TAN_LOSES_DIGITS_AT_POLES = Quirk(
    "8.5's tangent of 1.57079 is over 1% off.",
    "Near a pole, it is a series in the distance from there.",
)
TOPK_NEEDS_FINITE_KEYS = Quirk(
    "8.5's ITopKLayer skips NaN, and gives the index -1 for a row of -inf. No version documents NaN or ties.",
    "The layer is given finite keys that rank as the scores do, and argmax is made of comparisons.",
)

# Builds that fail or never end.
ABORTS_ON_NESTED_JOINS = Quirk(
    "8.5's builder ended the process on three networks in which slices and joins rolled two tensors that were then "
    "stacked. The last also had rolls by gathers. It built one tensor's roll along three axes.",
    "A roll along more than two axes, or of a complex tensor, is made of gathers. That form builds.",
)
ABORTS_ON_PROJECTIONS_IN_LOOPS = Quirk(
    "With dynamic shapes, 8.5's builder aborted the process for an LSTM with projections, and built the same without.",
    "The projection is folded into the state's weights, so that the loop is a plain LSTM's.",
)
CANNOT_BUILD_WHILE_LOOPS_WITH_A_SELECTOR = Quirk(
    "8.5 does not time a loop whose length depends on values, and then offers an algorithm selector no kernel for it.",
    "The loop goes to an inner engine, or else becomes loops of fixed counts, which conditionals skip.",
    _WEAKLY_TYPED,
)
CANNOT_CAST_EMPTY_BYTES = Quirk(
    "8.5 cannot build the cast of an empty uint8 tensor.",
    "The tensor enters or leaves the engine as float32, and TRTModule casts it.",
)
CANNOT_OBEY_PINS_BESIDE_QDQ = Quirk(
    "8.5 finds that an INT8 convolution with a float result breaks a constraint, though it has no pin. With "
    "OBEY_PRECISION_CONSTRAINTS the build fails.",
    "Such a network only prefers its constraints, and is rejected if the builder warns of a layer pinned to float32.",
    _WEAKLY_TYPED,
)
CANNOT_PIN_LINEAR_LAYERS = Quirk(
    "8.5 turns a product with a constant into a convolution and reshapes, which it then cannot build pinned.",
    "In half precision, such a product is lowered as a convolution.",
    _WEAKLY_TYPED,
)
CANNOT_PUT_PLUGINS_BETWEEN_BYTE_CASTS = Quirk(
    "8.5 cannot build a plugin right between the casts from and to uint8.",
    "An identity layer goes on each side.",
)
CANNOT_SCALE_DYNAMIC_AXES = Quirk(
    "8.5 cannot compile what follows a dynamic axis that was resized by scales.",
    "A dynamic resize is given its shape.",
)
COMPILES_LONG_SCANS_SLOWLY = Quirk(
    "8.5's build time grows steeply past 24 chained comparisons, and for 19x1024x2048 scores it does not return.",
    "A longer or larger argmax is made of reductions.",
)
COMPILES_MASKS_AS_ONE_REGION = Quirk(
    "8.5 compiles every layer's work on an attention mask as one region, and with many results offers it only in half.",
    "The layers share one bias, made once from the mask.",
)
COMPILES_TINY_LOOPS_SLOWLY = Quirk(
    "RTX takes minutes over a gated loop that multiplies a single row of fewer than 8 values by a matrix.",
    "The row and the matrix are padded with zeros.",
    _FROM_TEN,
)
CRASHES_ON_A_DIVIDED_CONVOLUTION = Quirk(
    "RTX's builder ends the process where a convolution is divided by one number and then multiplied by another.",
    "The divisor is repeated along an axis. If none has a fixed length above 1, its reciprocal multiplies.",
    _FROM_TEN,
)
OFFERS_LARGE_REGIONS_ONLY_IN_HALF = Quirk(
    "Where half precision is allowed, 8.5 offers a compiled region in float32 only if it has at most 16 edges, of any "
    "type. The steps after NMS have more. Casts at the edges, STRICT_TYPES, DIRECT_IO and Q/DQ layers change nothing.",
    "Such a region becomes a float32 engine of its own, which a plugin runs, or else is cut up by fences.",
    _EIGHT,
)

# Speed, and the rest.
CASTS_HALF_CONSTANTS_FOR_PLUGINS = Quirk(
    "8.5 stores a plugin's half constant in float32, and casts it on every call.",
    "Such weights are given as float32 values, each of which holds two halves.",
)
LINGERS_OVER_EACH_CONSTANT = Quirk(
    "8.5's builder asks for the GPU's properties ten times for each constant that a plugin reads, even a shared one.",
    "A layer's weights and bias are one input.",
)
DILATES_SLOWLY = Quirk(
    "In half precision, 8.5's kernel for a dilated depthwise convolution above 3x3 is four times slower.",
    "It becomes a plain convolution over a batch of smaller images.",
    _EIGHT,
)
LACKS_DLA = Quirk(
    "NVIDIA's migration guide for Jetson says so. The API stayed, so only the number tells.",
    "Asking for a DLA is an error.",
    Versions("10.8 to 11.3", lambda: (10, 8) <= tuple(map(int, _trt.library().__version__.split(".")[:2])) < (11, 4)),
)
LEAVES_TIME_IN_HALF_LAYERS = Quirk(
    "8.5 has no layer for a norm and did not fuse attention. It gives linear layers and tokens different layouts, and "
    "compiles each activation that it cannot fuse.",
    "Our own kernels take such layers, and the small convolutions among them.",
    _EIGHT,
)
MISREPORTS_HALF_FROM_PLUGINS = Quirk(
    "8.5 reports a plugin's half result as float32, so the layers after it were pinned to that.",
    "They read it through a cast. Other plugins read it as it is.",
    _WEAKLY_TYPED,
)
REFITS_ONLY_ON_A_GPU = Quirk(
    "With no GPU, RTX fails to build any refittable engine, and loads none.",
    "An engine for a target is built without the flag. A refit makes all its checks, and then builds it again.",
    _FROM_TEN,
)
WAITS_ON_THE_DEFAULT_STREAM = Quirk(
    "10.3's headers say that an enqueue on CUDA's default stream also synchronises.",
    "The engine runs on a stream of its own, joined by events.",
    _FROM_TEN,
)
WARNS_OF_A_USABLE_TIMING_CACHE = Quirk(
    "8.5 says that it will not use a timing cache with no compiled region, and then does.",
    "The log is muted while the cache is attached.",
)
