"""Draws a TensorRT network."""

from __future__ import annotations

import importlib
from typing import Any


def trt_network_to_dot_graph(network: Any) -> Any:
    """A `graphviz.Digraph` of the inputs, layers and outputs of `converted.network`, with shapes on its edges."""
    if network is None:
        raise ValueError("There is no network to draw. Convert with keep_network=True; a checkpoint has none.")
    try:
        graphviz = importlib.import_module("graphviz")
    except ImportError as error:
        raise ImportError("Drawing a network needs graphviz: pip install graphviz") from error
    dot = graphviz.Digraph()
    makers: dict[str, str] = {}
    reads: list[tuple[Any, str]] = []

    def add(node: str, label: str, inputs: list[Any], outputs: list[Any]) -> None:
        dot.node(node, graphviz.escape(label))  # a name would not do as the node's id: a colon there means a port
        reads.extend((tensor, node) for tensor in inputs if tensor is not None)
        makers.update((tensor.name, node) for tensor in outputs)

    for index, tensor in enumerate(map(network.get_input, range(network.num_inputs))):
        add(f"input{index}", tensor.name, [], [tensor])
    for index, layer in enumerate(map(network.get_layer, range(network.num_layers))):
        inputs, outputs = map(layer.get_input, range(layer.num_inputs)), map(layer.get_output, range(layer.num_outputs))
        add(f"layer{index}", layer.name, list(inputs), list(outputs))
    for index, tensor in enumerate(map(network.get_output, range(network.num_outputs))):
        add(f"output{index}", tensor.name, [tensor], [])
    for tensor, reader in reads:
        dot.edge(makers[tensor.name], reader, label=str(tensor.shape))
    return dot
