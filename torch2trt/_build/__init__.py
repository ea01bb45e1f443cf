"""From a graph to an engine: the network's definition, INT8, DLA, ONNX, caches and progress."""
