"""Conversion as well-known projects do it, each on a tiny model with the traits of theirs.

Like theirs, the samples are constant. Results are checked on other values.
"""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch2trt
from support import DEVICE, HAS_GPU, Net, as_module, assert_same, floats, needs_half, on_device
from torch2trt import _trt, trt
from torch2trt._evaluator import Evaluator
from torch2trt.torch2trt import TRTModule

pytestmark = pytest.mark.filterwarnings("ignore:This engine is for TensorRT-RTX")
HALF = 4e-3


def through_a_file(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return torch.load(file)


def restored(converted, state=None):
    """A new module from the checkpoint. With no GPU the evaluator stands in, once that is seen to have the engine."""
    state = state or through_a_file(converted.state_dict())
    loaded = TRTModule()
    loaded.load_state_dict(state)
    assert (loaded.input_names, loaded.output_names) == (converted.input_names, converted.output_names)
    if HAS_GPU:
        return loaded
    assert bytes(loaded.engine.serialize()) == bytes(converted.engine.serialize())
    return Net(torch2trt.reference(converted))


def assert_like_eager(module, model, *inputs, tolerance=HALF):
    inputs = on_device(inputs)
    with torch.no_grad():
        assert_same(module(*inputs), model(*inputs), tolerance)


def block(channels, features, activation, stride=1):
    norm = nn.BatchNorm2d(features)
    norm.running_mean.uniform_(-0.2, 0.2)
    return nn.Sequential(nn.Conv2d(channels, features, 3, stride, 1, bias=False), norm, activation)


def test_trt_pose():
    def forward(image, body, widen, parts, limbs):
        features = widen(body(image))
        return parts(features), limbs(features)

    widen = nn.Sequential(nn.ConvTranspose2d(8, 8, 4, 2, 1), nn.BatchNorm2d(8), nn.ReLU())
    heads = {"parts": nn.Conv2d(8, 2, 1), "limbs": nn.Conv2d(8, 4, 1)}
    model = as_module(Net(forward, body=block(3, 8, nn.ReLU(), 2), widen=widen, **heads))
    data = torch.zeros(1, 3, 8, 8, device=DEVICE)
    converted = torch2trt.torch2trt(model, [data], fp16_mode=True, max_workspace_size=1 << 25)
    assert_like_eager(restored(converted), model, floats(1, 3, 8, 8))


@needs_half
def test_jetbot_and_jetracer():
    layers = block(3, 8, nn.ReLU(inplace=True)), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)
    model = as_module(nn.Sequential(*layers)).half()
    converted = torch2trt.torch2trt(model, [torch.zeros(1, 3, 8, 8, device=DEVICE).half()], fp16_mode=True)
    assert_like_eager(restored(converted), model, floats(1, 3, 8, 8).half())


def one_stage_detector(image, stem, head):
    quarters = [image[..., row::2, column::2] for column in (0, 1) for row in (0, 1)]
    boxes, scores = head(stem(torch.cat(quarters, 1))).split(4, 1)
    return torch.cat([boxes, scores.sigmoid()], 1).flatten(start_dim=2).permute(0, 2, 1)


@pytest.mark.parametrize(
    ("has_gradients", "options"), [(False, {"max_batch_size": 2}), (True, {})], ids=["YOLOX", "ByteTrack"]
)
def test_yolox_and_bytetrack(has_gradients, options, tmp_path):
    model = as_module(Net(one_stage_detector, stem=block(12, 8, nn.SiLU(inplace=True)), head=nn.Conv2d(8, 6, 1)))
    options = {"fp16_mode": True, "log_level": trt.Logger.INFO, "max_workspace_size": 1 << 32, **options}
    with torch.set_grad_enabled(has_gradients):
        converted = torch2trt.torch2trt(model, [torch.ones(1, 3, 8, 8, device=DEVICE)], **options)
        assert torch.is_grad_enabled() == has_gradients
    module = restored(converted)
    for batch in {1, options.get("max_batch_size", 1)}:
        assert_like_eager(module, model, floats(batch, 3, 8, 8))

    # Their C++ programs know two bindings by name, and take both for float32.
    with open(tmp_path / "model.engine", "wb") as file:
        file.write(converted.engine.serialize())
    if HAS_GPU:
        bare = TRTModule(str(tmp_path / "model.engine"))
        assert (torch2trt.trt_num_inputs(bare.engine), torch2trt.trt_num_outputs(bare.engine)) == (1, 1)
        bindings = {name: bare.engine.get_tensor_dtype(name) for name in ("input_0", "output_0")}
    else:
        network = converted.network
        ports = *map(network.get_input, range(network.num_inputs)), *map(network.get_output, range(network.num_outputs))
        bindings = {port.name: port.dtype for port in ports}
    assert bindings == {"input_0": trt.float32, "output_0": trt.float32}


def test_nanosam_and_nanoowl():
    """The engine is built with no help from torch2trt, and its tensors are named in an order of the caller's."""
    builder = trt.Builder(_trt.logger())
    network, config = _trt.create_network(builder), builder.create_builder_config()
    _trt.leave_out_vendor_libraries(config)
    profile, names = builder.create_optimization_profile(), ["a", "b", "c", "d", "e"]
    tensors = {name: network.add_input(name, trt.float32, (-1, 2)) for name in names}
    for name in names:
        profile.set_shape(name, (1, 2), (2, 2), (4, 2))
    config.add_optimization_profile(profile)
    pairs = [left + right for left, right in zip(names, names[1:] + names[:1])]
    for pair in pairs:
        result = network.add_elementwise(*map(tensors.get, pair), trt.ElementWiseOperation.SUB).get_output(0)
        result.name = pair
        network.mark_output(result)
    if not HAS_GPU:
        _trt.set_target(config, _trt.DEFAULT_TARGET)
    plan = builder.build_serialized_network(network, config)
    runtime = trt.Runtime(_trt.logger()) if HAS_GPU else None
    engine = runtime.deserialize_cuda_engine(plan) if HAS_GPU else plan
    module = TRTModule(engine=engine, input_names=names[::-1], output_names=pairs[::-1])

    for points in (1, 3):
        given = on_device({name: floats(points, 2) for name in names})
        if HAS_GPU:
            results = module(*map(given.get, module.input_names))
        else:
            results = tuple(map(Evaluator(network, None)(given).get, module.output_names))
        assert_same(results, tuple(given[left] - given[right] for left, right in pairs[::-1]), 0)


@needs_half
def test_whisper_trt():
    pytest.importorskip("onnx")

    def decoder(text, audio, mask, query):
        text = text + (query(text) @ text.transpose(1, 2) + mask).softmax(-1) @ text
        return (text @ audio.transpose(1, 2) / 8).softmax(-1) @ audio

    def shapes(tokens, frames):
        return [(1, tokens, 8), (1, frames, 8), (tokens, tokens)]

    model = as_module(Net(decoder, query=nn.Linear(8, 8)))
    converted = torch2trt.torch2trt(
        model,
        [torch.zeros(shape, device=DEVICE) for shape in shapes(1, 6)],
        use_onnx=True,
        min_shapes=shapes(1, 1),
        opt_shapes=shapes(1, 6),
        max_shapes=shapes(5, 6),
        input_names=["x", "xa", "mask"],
        output_names=["output"],
        max_workspace_size=1 << 30,
        fp16_mode=True,
        log_level=trt.Logger.ERROR,
    )
    checkpoint = through_a_file({"dims": {"n_state": 8}, "decoder": converted.state_dict()})
    parent = nn.ModuleDict({"decoder": restored(converted, checkpoint["decoder"])})
    parent = (parent.cuda() if HAS_GPU else parent).eval()
    assert (converted.input_names, converted.output_names) == (["x", "xa", "mask"], ["output"])
    for tokens, frames in [(1, 6), (4, 3)]:
        text, audio, mask = (floats(*shape) / 2 for shape in shapes(tokens, frames))
        assert_like_eager(parent.decoder, model, text, audio, torch.full_like(mask, -torch.inf).triu(1))


# A value in INT8 is within 1/254 of its range, and two layers each round their inputs and weights.
@pytest.mark.parametrize(("mode", "tolerance"), [("fp16_mode", HALF), ("int8_mode", 4e-2)])
def test_yolact_edge(mode, tolerance):
    def pyramid(image, fine, coarse):
        near = fine(image)
        return near + F.interpolate(coarse(near), size=near.shape[2:], mode="bilinear", align_corners=False)

    fpn = Net(pyramid, fine=block(3, 8, nn.ReLU()), coarse=block(8, 8, nn.ReLU(), 2))
    model = as_module(Net(lambda image, fpn: fpn(image).mean(1), fpn=fpn))
    images = on_device(floats(8, 3, 9, 9))
    with torch.no_grad():
        want = model(images[:2])
    options = {mode: True, "int8_calib_dataset": images if mode == "int8_mode" else None}
    sample = torch.ones(1, 3, 9, 9, device=DEVICE)
    converted = torch2trt.torch2trt(model.fpn, [sample], strict_type_constraints=True, max_batch_size=2, **options)
    model.fpn = restored(converted)
    assert_same(model(images[:2]), want, tolerance)
    assert_same(model(images[:1]), want[:1], tolerance)
