"""TensorRT-RTX has no plugins. A layer of zeros takes the place of each result, and there the evaluator computes it."""

from torch2trt import _evaluator


def placeholders(monkeypatch):
    """Gives `add(net, inputs, shape, dtype, function)`. The function takes the inputs' values."""
    calls, input_names, compute = {}, _evaluator.input_names, _evaluator._compute

    def add(net, inputs, shape, dtype, function):
        handles, result = list(map(net.handle, inputs)), net.identity(net.expand(net.cast(0, dtype), shape))
        layer = net.network.get_layer(net.network.num_layers - 1)
        layer.name += f" in the place of plugin {len(calls)}"
        calls[layer.name] = handles, function
        return result

    def names_with_the_plugins(layer):
        return input_names(layer) + [x.name for x in calls.get(getattr(layer, "name", None), [[]])[0]]

    def computed(layer, tensors):
        if getattr(layer, "name", None) not in calls:
            return compute(layer, tensors)
        handles, function = calls[layer.name]
        result = function(*(tensors[x.name] for x in handles))
        assert result.shape == tensors[input_names(layer)[0]].shape
        return {layer.get_output(0).name: result}

    monkeypatch.setattr(_evaluator, "input_names", names_with_the_plugins)
    monkeypatch.setattr(_evaluator, "_compute", computed)
    return add
