"""TensorRT 8.5's compiled regions, as its builder was seen to form them: it joins all the layers that it can."""

from collections import defaultdict

from torch2trt import _trt
from torch2trt._evaluator import _needed_layers
from torch2trt._evaluator.loops import Choice, Loop, input_names, output_names

MOST_EDGES, _LONG_ROW = 16, 1000
_NATIVE = ("CONVOLUTION", "DECONVOLUTION", "POOLING", "RESIZE", "PLUGIN_V2")


def edge_counts(network):
    """Every layer goes into the last region that it can. Constants and shapes are compiled into their readers."""
    results = [network.get_output(number).name for number in range(network.num_outputs)]
    computed, layers = {network.get_input(number).name for number in range(network.num_inputs)}, []
    for layer in _needed_layers(network, results):
        kind = "LOOP" if isinstance(layer, (Loop, Choice)) else _trt.layer_type(layer)
        operands = computed.intersection(input_names(layer))
        is_native = kind in _NATIVE or (
            kind == "TOPK" and layer.get_input(0).shape[_trt.axes_in(layer.axes)[0]] < _LONG_ROW
        )
        if kind != "SHAPE" and (operands or is_native):
            layers.append((is_native, operands, output_names(layer)))
            computed.update(output_names(layer))

    depths, readers = defaultdict(int), defaultdict(set, {name: {None} for name in results})
    edges, makers = defaultdict(set), {}
    for is_native, operands, made in reversed(layers):
        depth = max((depths[name] for name in made), default=0)  # how many native layers may follow
        makers.update(dict.fromkeys(made, region := None if is_native else depth))
        for name in operands:
            depths[name] = max(depths[name], depth + is_native)
            readers[name].add(region)
    for name, regions in readers.items():
        for region in regions - {makers.get(name)}:
            edges[region].add(name)
            edges[makers.get(name)].add(name)
    return [len(names) for region, names in edges.items() if region is not None]
