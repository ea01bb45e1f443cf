"""Lets TensorRT 8's builder time only a sample of each layer's kernels, for tests that ask nothing about speed."""

import contextlib
import math
from collections import defaultdict
from unittest import mock

from torch2trt import _trt
from torch2trt._build import building, request
from torch2trt._trt import weak_typing

MOST, MOST_POINTWISE = 10, 2


def sampled(context, choices, allowed):
    """Every implementation stays on offer, in each of its formats and types."""
    kinds = defaultdict(list)
    for index in allowed:
        edges = [choices[index].get_algorithm_io_info(edge) for edge in range(context.num_inputs + context.num_outputs)]
        formats = [(int(edge.tensor_format), int(edge.dtype)) for edge in edges]
        kinds[choices[index].algorithm_variant.implementation, tuple(formats)].append(index)
    most = MOST_POINTWISE if context.name.startswith("PWN(") else MOST
    return sorted(index for kind in kinds.values() for index in kind[:: math.ceil(len(kind) / most)])


@contextlib.contextmanager
def few_kernels():
    build, select = building.build, weak_typing.select_float32_edges

    class Selector(_trt.library().IAlgorithmSelector):
        def select_algorithms(self, context, choices):
            return sampled(context, choices, range(len(choices)))

        def report_algorithms(self, contexts, choices):
            """TensorRT requires this method."""

    selector = Selector()

    def build_from_few(builder, network, config, *rest):
        if not _trt.count_layers(network, "LOOP_OUTPUT"):  # 8.5 cannot build NMS's loop with a selector
            config.algorithm_selector = selector  # torch2trt's own takes its place where that is needed
        return build(builder, network, config, *rest)

    def select_from_few(context, choices, only_in_half):
        return sampled(context, choices, select(context, choices, only_in_half))

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(building, "build", build_from_few))
        patches.enter_context(mock.patch.object(weak_typing, "select_float32_edges", select_from_few))
        patches.enter_context(mock.patch.object(request.Request, "caches_timings", False))  # these engines are slow
        yield
