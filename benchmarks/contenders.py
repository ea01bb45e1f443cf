"""Each way to run a workload. A function here takes an `Instance`, and gives what is called."""

import collections
import collections.abc
import copy
import functools
import inspect
import io
import os
import threading
from dataclasses import replace
from pathlib import Path

import torch

from models import Model


def once(build):
    """For an engine that two contenders call."""

    def built(instance):
        if build not in instance.built:
            instance.built[build] = build(instance)
        return instance.built[build]

    return built


def converted(instance, **options):
    import torch2trt

    return torch2trt.torch2trt(instance.model, list(instance.examples[-1]), **instance.options, **options)


default_call = once(converted)


def our_engine(instance):
    """What C++ gets: on TensorRT 8, int32 labels."""
    import torch2trt

    return torch2trt.TRTModule(default_call(instance).engine)


def without_the_input_check(instance):
    from torch2trt.trt_module import engine_of

    unchecked = copy.deepcopy(default_call(instance))
    engine_of(unchecked).signature = replace(engine_of(unchecked).signature, limits={})
    return unchecked


def beside_a_thread(instance):
    """The thread is there before the first call, as a camera's is, and stays until the process ends."""
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    return converted(instance)


def bare_layers(instance):
    """IResizeLayer and ITopKLayer as they are, which is wrong for NaN and masked scores."""
    import layers

    def tail(scores):
        if isinstance(instance.model.tail, functools.partial):
            return layers.bare_topk(scores, instance.model.tail.keywords["k"], 1)
        return layers.bare_topk(scores, 1, 1)[1].squeeze(1)

    return converted(replace(instance, model=Model(instance.model.body, tail).eval()), plugins=False)


def fixed_part(instance):
    return Model(instance.model.body, instance.model.tail).eval()


def then(function, rest):
    """Leaves `rest` to PyTorch. It costs nothing where there is none."""
    if isinstance(rest, torch.nn.Identity):
        return function

    def call(*inputs):
        return rest(function(*inputs))

    call.engine = getattr(function, "engine", None)
    return call


def replayed(function):
    """As one CUDA graph, whose inputs and outputs are not even copied. Other inputs get a new graph."""
    held = graph = result = None

    def call(*inputs):
        nonlocal held, graph, result
        if held is None or held[0] is not inputs[0]:
            for _ in range(3):
                function(*inputs)
            held, graph = inputs, torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                result = function(*inputs)
        graph.replay()
        return result

    return call


def compiled(instance):
    torch._dynamo.reset()
    function = torch.compile(fixed_part(instance), dynamic=instance.is_dynamic)
    is_whole_model = bool(instance.options)  # the GPU's clock puts an operation under a graph itself
    return then(replayed(function) if is_whole_model else function, instance.model.cut)


def compiled_with_its_own_graphs(instance):
    """As most programs call it: it checks its guards, and copies the input."""
    function = torch.compile(fixed_part(instance), dynamic=instance.is_dynamic, mode="reduce-overhead")
    return then(function, instance.model.cut)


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
    keep(path, configs[0][2].serialize())
    return result


def keep(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    written = path.with_suffix(f".{os.getpid()}")  # the run may be stopped at any time
    written.write_bytes(bytes(data))
    written.replace(path)


def opset_for(trt):
    """LayerNormalization is in 17, and TensorRT has a layer for it from 8.6 on."""
    return 17 if hasattr(trt.INetworkDefinition, "add_normalization") else 16


def by_tracing():
    """The newer exporter's opsets are beyond TensorRT 8."""
    has_two = "dynamo" in inspect.signature(torch.onnx.export).parameters
    return functools.partial(torch.onnx.export, **({"dynamo": False} if has_two else {}))


def onnx_ports(instance):
    """The inputs' names, and the dtype that each output has in eager."""
    wanted = fixed_part(instance)(*instance.examples[-1])
    outputs = {f"y{number}": y.dtype for number, y in enumerate(wanted if isinstance(wanted, tuple) else [wanted])}
    return [f"x{number}" for number in range(len(instance.examples[-1]))], outputs


def parsed(instance, trt, builder, logger):
    """The network, and what keeps its weights alive."""
    (names, outputs), exported = onnx_ports(instance), io.BytesIO()
    axes = {name: {0: "batch", 1: "length"} for name in names if instance.is_dynamic}
    ports = {"input_names": names, "output_names": [*outputs], "dynamic_axes": axes}
    by_tracing()(fixed_part(instance), instance.examples[-1], exported, opset_version=opset_for(trt), **ports)
    network = builder.create_network(int(hasattr(trt.NetworkDefinitionCreationFlag, "EXPLICIT_BATCH")))
    parser = trt.OnnxParser(network, logger)
    assert parser.parse(exported.getvalue()), parser.get_error(0).desc()
    return network, parser


def onnx_plan(instance):
    """The file of the engine from torch.onnx.export and TensorRT's parser. It is kept, since a build takes minutes."""

    def convert(trt):
        builder = trt.Builder(logger := trt.Logger(trt.Logger.ERROR))
        (network, _parser), config = parsed(instance, trt, builder, logger), builder.create_builder_config()
        if hasattr(trt.BuilderFlag, "FP16"):
            config.set_flag(trt.BuilderFlag.FP16)
        if instance.is_dynamic:
            profile = builder.create_optimization_profile()
            for number, shapes in enumerate(zip(*(instance.options[f"{end}_shapes"] for end in ("min", "opt", "max")))):
                profile.set_shape(network.get_input(number).name, *shapes)
            config.add_optimization_profile(profile)
        keep(path, builder.build_serialized_network(network, config))

    if not (path := Path(os.environ["XDG_CACHE_HOME"], "engines", "onnx.engine")).exists():
        as_a_careful_user_builds(convert)
    return path


@once
def onnx_engine(instance):
    """Called with as little Python as can be."""
    import tensorrt as trt

    plan, (names, outputs), is_dynamic = onnx_plan(instance).read_bytes(), onnx_ports(instance), instance.is_dynamic
    runtime = trt.Runtime(logger := trt.Logger(trt.Logger.ERROR))
    engine = runtime.deserialize_cuda_engine(plan)
    context = engine.create_execution_context()
    known = {"HALF": torch.float16, "FLOAT": torch.float32, "INT32": torch.int32, "INT64": torch.int64}
    dtypes = {name: known[engine.get_tensor_dtype(name).name] for name in [*names, *outputs]}
    assert [dtypes[name] for name in names] == [x.dtype for x in instance.examples[-1]]
    shape = forms = None

    def call(*inputs):
        nonlocal shape, forms
        if inputs[0].shape != shape:
            for name, x in zip(names, inputs) if is_dynamic else ():
                context.set_input_shape(name, tuple(x.shape))
            shape, forms = inputs[0].shape, [(tuple(context.get_tensor_shape(y)), dtypes[y]) for y in outputs]
        results = [torch.empty(size, dtype=dtype, device=inputs[0].device) for size, dtype in forms]
        for name, tensor in zip(dtypes, (*inputs, *results)):
            context.set_tensor_address(name, tensor.data_ptr())
        context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
        results = tuple(y.to(dtype) for y, dtype in zip(results, outputs.values()))
        return results if len(results) > 1 else results[0]

    call.engine, call.kept = engine, (runtime, logger)
    return call


def upstream(instance):
    """NVIDIA's torch2trt, which this process finds first. It is given the two converters that MobileNetV3 needs."""
    collections.Sequence = collections.abc.Sequence
    import torch2trt

    if not instance.suits_upstream:  # its use_onnx would build the same engine again
        names, outputs = onnx_ports(instance)
        return then(torch2trt.TRTModule(str(onnx_plan(instance)), names, [*outputs]), instance.model.cut)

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

        options = {**instance.options, "max_workspace_size": 1 << 32}
        return torch2trt.torch2trt(instance.model.body, list(instance.examples[-1]), **options)

    return then(then(as_a_careful_user_builds(convert), instance.model.tail), instance.model.cut)


CONTENDERS = {
    "torch2trt": default_call,
    "engine": our_engine,
    "unchecked": without_the_input_check,
    "beside a thread": beside_a_thread,
    "no plugins": functools.partial(converted, plugins=False),
    "bare layers": bare_layers,
    "eager": lambda instance: instance.model,
    "torch.compile": compiled,
    "reduce-overhead": compiled_with_its_own_graphs,
    "ONNX": lambda instance: then(onnx_engine(instance), instance.model.cut),
    "ONNX graph": lambda instance: then(replayed(onnx_engine(instance)), instance.model.cut),
    "upstream": upstream,
}
