"""TensorRT 8.5's compiled regions, as its builder was seen to form them: it joins all the layers that it can."""

from collections import defaultdict

from torch2trt import _trt
from torch2trt._evaluator import _needed_layers
from torch2trt._evaluator.loops import Choice, Loop, input_names, output_names

MOST_EDGES = 16
_NATIVE = ("CONVOLUTION", "DECONVOLUTION", "POOLING", "RESIZE", "TOPK", "SCATTER", "PLUGIN_V2")


def edge_counts(network):
    """Every layer goes into the earliest region that it can. Constants and shapes are compiled into their readers."""
    results = [network.get_output(number).name for number in range(network.num_outputs)]
    levels = {network.get_input(number).name: 0 for number in range(network.num_inputs)}
    makers, edges = {}, defaultdict(set)
    for layer in _needed_layers(network, results):
        kind = "LOOP" if isinstance(layer, (Loop, Choice)) else _trt.layer_type(layer)
        operands = [name for name in input_names(layer) if name in levels]
        if kind == "SHAPE" or not (operands or kind in _NATIVE):
            continue
        level = max((levels[name] for name in operands), default=0)
        region = None if kind in _NATIVE else level
        for name in operands:
            if makers.get(name) != region:
                edges[region].add(name)
                edges[makers.get(name)].add(name)
        for name in output_names(layer):
            levels[name], makers[name] = level + (region is None), region
    for name in results:
        edges[makers.get(name)].add(name)
    return [len(names) for region, names in edges.items() if region is not None]
