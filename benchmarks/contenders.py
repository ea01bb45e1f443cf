"""Each way to run a workload. A function here gives the callable, and facts about it."""

import collections
import collections.abc
import copy
import io
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch


def timed_conversion(model, x, **options):
    import torch2trt

    start = time.perf_counter()
    return torch2trt.torch2trt(model, [torch.zeros_like(x)], **options), time.perf_counter() - start


def ours(instance, section):
    if not instance.times_conversion:
        converted, _ = timed_conversion(instance.model, instance.x, plugins=True)
        return converted, {"scratch_bytes": converted.engine.device_memory_size}
    retrained = copy.deepcopy(instance.model)
    next(retrained.parameters()).mul_(0.5)
    models = {"first": instance.model, "again": instance.model, "other weights": retrained}
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, XDG_CACHE_HOME=empty):
        runs = {name: timed_conversion(model, instance.x, plugins=True) for name, model in models.items()}
    converted, seconds = runs["first"][0], {name: round(run[1], 2) for name, run in runs.items()}
    return converted, {"scratch_bytes": converted.engine.device_memory_size, "seconds": seconds}


def our_engine(instance, section):
    """What C++ gets: on TensorRT 8, int32 labels."""
    import torch2trt

    return torch2trt.TRTModule(ours(instance, section)[0].engine), {}


def without_plugins(instance, section):
    converted, _ = timed_conversion(instance.model, instance.x, plugins=False)
    return converted, {"scratch_bytes": converted.engine.device_memory_size}


def bare_layers(instance, section):
    """IResizeLayer and ITopKLayer as they are, which is wrong for NaN and masked scores."""
    import layers

    def forward(x):
        if section == "topk":
            return layers.bare_topk(x, instance.model.tail.keywords["k"], 1)
        return layers.bare_topk(instance.model.body(x), 1, 1)[1].squeeze(1)

    return timed_conversion(forward, instance.x, plugins=False)[0], {}


def eager(instance, section):
    if section != "model":
        return instance.model, {}
    torch.backends.cudnn.benchmark = True
    return instance.model.to(memory_format=torch.channels_last), {}


def compiled(instance, section):
    """A whole model runs channels-last, as one CUDA graph whose input and outputs are not even copied."""
    torch._dynamo.reset()
    function = torch.compile(eager(instance, section)[0], dynamic=False)
    if section != "model":
        return function, {}
    x, graph = instance.x.contiguous(memory_format=torch.channels_last), torch.cuda.CUDAGraph()
    for _ in range(3):
        function(x)
    with torch.cuda.graph(graph):
        result = function(x)
    return lambda _, kept=(x, function): graph.replay() or result, {}


def compiled_with_its_own_graphs(instance, section):
    """As most programs call it: it checks its guards, and copies the input."""
    return torch.compile(eager(instance, section)[0], dynamic=False, mode="reduce-overhead"), {}


def as_a_careful_user_builds(convert):
    """Without cuDNN and cuBLAS tactics, like ours. Both peers share one timing cache, and so the same kernels."""
    import tensorrt as trt

    create, configs, path = trt.Builder.create_builder_config, [], Path(os.environ["XDG_CACHE_HOME"], "peer-timings")

    def create_builder_config(builder):
        config = create(builder)
        vendors = (getattr(trt.TacticSource, name, None) for name in ("CUBLAS", "CUBLAS_LT", "CUDNN"))
        config.set_tactic_sources(config.get_tactic_sources() & ~sum(1 << int(s) for s in vendors if s is not None))
        cache = config.create_timing_cache(path.read_bytes() if path.exists() else b"")
        if cache is None or not config.set_timing_cache(cache, False):  # it is from another GPU
            config.set_timing_cache(cache := config.create_timing_cache(b""), False)
        configs.append((builder, config, cache))
        return config

    trt.Builder.create_builder_config = create_builder_config
    try:
        result = convert(trt)
    finally:
        trt.Builder.create_builder_config = create
    path.parent.mkdir(parents=True, exist_ok=True)
    written = path.with_suffix(f".{os.getpid()}")  # the other peer may be reading
    written.write_bytes(bytes(configs[0][2].serialize()))
    written.replace(path)
    return result


def onnx_route(instance, section):
    """torch.onnx.export and TensorRT's parser, called with as little Python as can be."""
    exported, wanted = io.BytesIO(), instance.model(instance.x)
    wanted = list(wanted) if isinstance(wanted, tuple) else [wanted]
    names = [f"y{number}" for number in range(len(wanted))]
    options = {"dynamo": False} if torch.__version__ >= "2.5" else {}
    torch.onnx.export(
        instance.model, (instance.x,), exported, input_names=["x"], output_names=names, opset_version=13, **options
    )

    def convert(trt):
        logger = trt.Logger(trt.Logger.ERROR)
        builder, runtime = trt.Builder(logger), trt.Runtime(logger)
        network = builder.create_network(int(hasattr(trt.NetworkDefinitionCreationFlag, "EXPLICIT_BATCH")))
        parser, config = trt.OnnxParser(network, logger), builder.create_builder_config()
        assert parser.parse(exported.getvalue()), parser.get_error(0).desc()
        if hasattr(trt.BuilderFlag, "FP16"):
            config.set_flag(trt.BuilderFlag.FP16)
        engine = runtime.deserialize_cuda_engine(builder.build_serialized_network(network, config))
        return engine, engine.create_execution_context(), runtime, logger

    engine, context, *kept = as_a_careful_user_builds(convert)
    dtypes = {"HALF": torch.float16, "FLOAT": torch.float32, "INT32": torch.int32, "INT64": torch.int64}
    ports = [(name, y.shape, dtypes[engine.get_tensor_dtype(name).name], y.dtype) for name, y in zip(names, wanted)]
    assert dtypes[engine.get_tensor_dtype("x").name] == instance.x.dtype

    def call(x, kept=(engine, kept)):
        context.set_tensor_address("x", x.data_ptr())
        outputs = [torch.empty(shape, dtype=dtype, device=x.device) for _, shape, dtype, _ in ports]
        for name, y in zip(names, outputs):
            context.set_tensor_address(name, y.data_ptr())
        context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
        outputs = [y.to(port[3]) for y, port in zip(outputs, ports)]
        return outputs if len(outputs) > 1 else outputs[0]

    return call, {"scratch_bytes": engine.device_memory_size}


def upstream(instance, section):
    """NVIDIA's torch2trt, which this process finds first. It is given the two converters that MobileNetV3 needs."""
    collections.Sequence = collections.abc.Sequence
    import torch2trt

    def convert(trt):
        def hard_sigmoid(ctx):
            layer = ctx.network.add_activation(ctx.method_args[0]._trt, trt.ActivationType.HARD_SIGMOID)
            layer.alpha, layer.beta = 1 / 6, 0.5
            return layer.get_output(0)

        @torch2trt.tensorrt_converter("torch.nn.functional.hardsigmoid")
        def convert_hardsigmoid(ctx):
            ctx.method_return._trt = hard_sigmoid(ctx)

        @torch2trt.tensorrt_converter("torch.nn.functional.hardswish")
        def convert_hardswish(ctx):
            operands = ctx.method_args[0]._trt, hard_sigmoid(ctx)
            ctx.method_return._trt = ctx.network.add_elementwise(*operands, trt.ElementWiseOperation.PROD).get_output(0)

        is_half = instance.x.dtype == torch.float16
        return torch2trt.torch2trt(instance.model.body, [instance.x], fp16_mode=is_half, max_workspace_size=1 << 32)

    body, tail = as_a_careful_user_builds(convert), instance.model.tail
    return body if section == "call" else lambda x: tail(body(x)), {"scratch_bytes": body.engine.device_memory_size}


CONTENDERS = {
    "torch2trt": ours,
    "engine": our_engine,
    "no plugins": without_plugins,
    "bare layers": bare_layers,
    "eager": eager,
    "torch.compile": compiled,
    "reduce-overhead": compiled_with_its_own_graphs,
    "ONNX": onnx_route,
    "upstream": upstream,
}
