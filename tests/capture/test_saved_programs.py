"""TorchScript modules and exported programs convert as their originals do, and nothing in them is frozen."""

import enum
import io
import math
import threading
from typing import Any, Dict, List, NamedTuple, Optional, Tuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._jit_internal import BroadcastingList2

import torch2trt
from support import assert_matches_eager, assert_points_at, assert_same, convert, floats, on_device, refusal, runner
from support.machine import DEVICE
from torch2trt._capture.saved_programs import script_builtins

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*:DeprecationWarning")
needs_dims = pytest.mark.skipif(not hasattr(torch.export, "Dim"), reason="torch.export.Dim is from torch 2.2")


def loaded(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def exported(model, *inputs, shapes=None):
    return torch.export.export(model.to(DEVICE), on_device(inputs), **({"dynamic_shapes": shapes} if shapes else {}))


SCRIPTS = {
    "traced": lambda model, x: torch.jit.trace(model, x),
    "scripted": lambda model, x: torch.jit.script(model),
    "traced and loaded": lambda model, x: loaded(torch.jit.trace(model, x)),
    "scripted and loaded": lambda model, x: loaded(torch.jit.script(model)),
    "frozen": lambda model, x: torch.jit.freeze(torch.jit.script(model)),
}


def saved(form, model, x):
    return SCRIPTS[form](model.to(DEVICE).eval(), on_device(x))


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList([nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(True))])
        self.stages[0][1].running_mean.normal_()

    def forward(self, x):
        y = x
        for stage in self.stages:
            y = stage(y)
        scores = F.interpolate(y, size=(x.shape[2] * 2 + 1, x.shape[3] // 2), mode="bilinear")
        return scores.view(x.shape[0], -1), F.interpolate(y, scale_factor=1.7).argmax(1), F.adaptive_avg_pool2d(y, 1)


RANGE = {"min_shapes": [(1, 2, 4, 4)], "max_shapes": [(3, 2, 9, 12)]}
LENGTHS = {"min_shapes": [(2,)], "max_shapes": [(9,)]}


def layers(converted):
    return sorted(str(converted.network.get_layer(n).type) for n in range(converted.network.num_layers))


@pytest.fixture(scope="module")
def original():
    model = Segmenter().eval()
    return model, convert(model, floats(2, 2, 6, 8), **RANGE)


@pytest.mark.parametrize("form", SCRIPTS)
def test_a_script_gives_its_originals_network(form, original):
    x = floats(2, 2, 6, 8)
    program = saved(form, original[0], x)
    converted = assert_matches_eager(program, x, also=[[floats(1, 2, 4, 5)], [floats(3, 2, 9, 11)]], **RANGE)
    assert layers(converted) == layers(original[1])
    assert [each.route for each in converted.routes] == [each.route for each in original[1].routes]


@needs_dims
def test_an_exported_program_gives_its_originals_network(original):
    axes = {0: torch.export.Dim("batch", max=3)}
    program, x = exported(original[0], floats(2, 2, 6, 8), shapes=[axes]), on_device(floats(3, 2, 6, 8))
    converted = torch2trt.torch2trt(program, [x], max_batch_size=3)
    if torch.__version__ >= "2.4":  # earlier exports take a resize apart
        assert layers(converted) == layers(convert(original[0], x, max_batch_size=3))
    assert_same(runner(converted)(x[:1]), original[0](x[:1]), 1e-5)


@pytest.mark.parametrize("form", ["traced", "scripted", "exported"])
def test_the_tools_take_them_in_half_precision(form):
    model, x = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.ReLU(True)).eval(), on_device(floats(2, 2, 3, 3))
    program = exported(model, x) if form == "exported" else saved(form, model, x)
    assert torch2trt.check(program, [x], fp16_mode=True)
    assert torch2trt.verify(program, torch2trt.torch2trt(program, [x], fp16_mode=True), [x])
    assert not torch2trt.verify(program, convert(nn.Conv2d(2, 3, 1), x), [x])
    assert torch2trt.diagnose(program, [x], fp16_mode=True)


def halved(x: torch.Tensor, parts: int = 2):
    return x[: x.shape[0] // parts] * x.shape[0]


def test_scripts_inside_an_ordinary_model():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.function = torch.jit.trace(nn.Softmax(0), floats(4)), torch.jit.script(halved)

        def forward(self, x):
            return self.function(x=self.inner(x))

    assert_matches_eager(Outer(), floats(4), also=[[floats(7)]], **LENGTHS)


class Found(NamedTuple):
    parts: Dict[str, torch.Tensor]
    total: torch.Tensor


def test_containers_and_control_flow():
    def gather(xs: List[torch.Tensor], bias: Optional[torch.Tensor] = None):
        scaled: List[torch.Tensor] = []
        for number, x in enumerate(xs[::-1]):
            with torch.no_grad():
                scaled.append(x * (number + 1) / max(x.size(0), 3))
        total = torch.stack(scaled).sum(0, dtype=xs[0].dtype)
        return Found({"first": scaled.pop(0)}, total if bias is None else total + bias)

    shapes = {"min_shapes": [[(2,), (2,)]], "max_shapes": [[(9,), (9,)]]}
    assert_matches_eager(torch.jit.script(gather), [floats(4), floats(4)], also=[[[floats(2), floats(2)]]], **shapes)


def test_a_branch_on_a_size_is_refused_or_checked_on_each_call():
    @torch.jit.script
    def branching(x):
        if x.size(0) == 7:
            return -x
        return x + 1

    assert_points_at(refusal(branching, floats(7), **LENGTHS), "x.size(0) == 7")
    with pytest.raises(ValueError, match=r"x.size\(0\) == 7"):
        runner(convert(branching, floats(4), **LENGTHS))(on_device(floats(7)))


def test_a_loop_over_a_size_is_refused_and_a_branch_on_a_value_is_followed():
    def looping(x):
        for _ in range(len(x)):
            x = x * 2
        return x

    def branching(x):
        return x if bool(x[0] > 0) else -x

    assert_points_at(refusal(torch.jit.script(looping), floats(4), **LENGTHS), "range(len(x))")
    assert_matches_eager(torch.jit.script(branching), floats(4).abs(), also=[[-floats(4).abs()]])


class Counting(nn.Module):
    seen: List[int]

    def __init__(self, way):
        super().__init__()
        self.way, self.calls, self.seen = way, 0, [0]
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        if self.way == "calls":
            self.calls += 1
        elif self.way == "seen":
            self.seen.append(1)
        elif self.way == "total":
            self.total = self.total + 1
        return x + self.total // 1000 + (self.calls + len(self.seen)) // 1000


@pytest.mark.parametrize("way", ["calls", "seen", "total"])
def test_state_in_attributes_is_refused_and_left_as_it_was(way):
    model = torch.jit.script(Counting(way))
    message = refusal(model, floats(3))
    assert f"changes the attribute {way}" in message
    assert_points_at(message, f"self.{way}")
    assert (model.calls, model.seen, model.total.item()) == (0, [0], 0)


def test_state_that_python_keeps_in_a_script_is_refused():
    inner = torch.jit.script(Counting("").to(DEVICE))

    def forward(x):
        inner.calls += 1
        return inner(x)

    assert_points_at(refusal(forward, floats(3)), "inner.calls += 1")
    assert inner.calls == 0


@pytest.mark.parametrize("form", ["traced", "scripted and loaded", pytest.param("exported", marks=needs_dims)])
def test_an_error_names_the_submodule_and_the_original_line(form):
    class Odd(nn.Module):
        def forward(self, x):
            return x.lgamma()

    model, x = nn.Sequential(nn.ReLU(), nn.Sequential(Odd())), floats(3)
    message = torch2trt.check(exported(model, x) if form == "exported" else saved(form, model, x), [on_device(x)]).text
    assert "submodule 1.0," in message
    assert_points_at(message, "x.lgamma()")


def test_a_script_in_training_mode_is_refused():
    x = on_device(floats(4, 3))
    assert "training mode" in torch2trt.check(torch.jit.script(nn.BatchNorm1d(3).to(x.device)), [x]).text


def test_a_misreading_is_found_by_torchs_own_interpreter(monkeypatch):
    monkeypatch.setitem(script_builtins.WITHOUT_TENSORS, "aten::floordiv", lambda a, b: a // b + 1)
    assert "differs from PyTorch's" in refusal(torch.jit.script(halved), floats(6))


def test_a_trace_with_several_numbers_in_it():
    def scaled(x):
        return x * ((3 - x.size(0)) // 2) + (3 - x.size(0)) % 3 + 2

    assert_matches_eager(torch.jit.trace(scaled, on_device(floats(5))), floats(5), also=[[floats(8)]], **LENGTHS)


def test_conversion_neither_uses_nor_warms_up_a_scripts_fuser():
    @torch.jit.script
    def swish(x):
        return x * x.sigmoid()

    convert(swish, floats(3))
    with pytest.raises(RuntimeError):  # it has no plan before its first call
        swish.get_debug_state()


class Sign(enum.Enum):
    MINUS = -1


class Doubled:
    def __init__(self, x: torch.Tensor):
        self.x = x * 2


def test_what_python_hands_a_scripted_helper_and_gets_back():
    @torch.jit.script
    def helper(pair: Any, sign: Sign, dtype: torch.dtype, device: torch.device, pad: BroadcastingList2[int], by: float):
        assert isinstance(pair, Tuple[torch.Tensor, torch.Tensor])
        factors = [3, 1, 2]
        factors.sort()
        factors.remove(1)
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=False):
            y = pair[0].clamp(max=1 / by) * sign.value * factors[0]
        return Doubled(F.pad(y + torch.ones(1, dtype=dtype, device=device), pad))

    def forward(x):
        return helper((x, x), Sign.MINUS, x.dtype, x.device.type, 1, 0.0).x

    assert_matches_eager(forward, floats(4), also=[[floats(7)]], **LENGTHS)


def test_a_size_in_a_tensor_is_not_frozen():
    def holding(x):
        n = x.size(0)
        halves, shape = torch.tensor([[n / 2], [1.0]], device=x.device), torch.tensor(x.shape, device=x.device)
        return x * (torch.tensor(n, device=x.device) == 7), x + halves, shape

    assert_matches_eager(torch.jit.script(holding), floats(4), also=[[floats(7)]], **LENGTHS)


def test_a_size_in_a_text_is_not_frozen():
    def spelling(x):
        return x + 1 if f"{x.size(0)}" + "." == "7." else x

    assert_points_at(refusal(torch.jit.script(spelling), floats(4), **LENGTHS), '== "7."')


def test_a_method_that_the_script_leaves_to_python():
    class Partly(nn.Module):
        def __init__(self, step):
            super().__init__()
            self.factor, self.step = 2, step

        @torch.jit.ignore
        def scaled(self, x):
            self.factor += self.step
            return x * self.factor

        def forward(self, x):
            return self.scaled(x)

    assert_matches_eager(torch.jit.script(Partly(0)), floats(4), also=[[floats(7)]], **LENGTHS)
    counting = torch.jit.script(Partly(1))
    assert "changes the attribute factor" in refusal(counting, floats(4))
    assert counting.factor == 2


def test_a_remainder_of_a_scaled_size():
    def wrapped(x):
        return x * ((int(x.size(0) * 0.7) - 3) % 4)

    assert_matches_eager(torch.jit.script(wrapped), floats(4), also=[[floats(2)], [floats(9)]], **LENGTHS)


def test_other_threads_keep_torchs_interpreter():
    counting, x = torch.jit.script(Counting("calls")), floats(3).cpu()

    def forward(y):
        thread = threading.Thread(target=counting, args=[x])
        thread.start()
        thread.join()
        return y + 1

    torch2trt.check(forward, [on_device(x)])
    assert counting.calls > 0


class Flipping(nn.Module):
    def forward(self, x):
        return x + 1 if x.shape[0] <= 6 else -x


def test_a_static_export_takes_no_other_shape():
    program = exported(Flipping(), floats(4))
    assert not torch2trt.check(program, [on_device(floats(4))], min_shapes=[(4,)], max_shapes=[(9,)])


@needs_dims
def test_an_exported_range_is_honoured():
    program, x = exported(Flipping(), floats(4), shapes=[{0: torch.export.Dim("n", min=3, max=6)}]), floats(4)
    module = program.module()
    assert_matches_eager(lambda x: module(x), x, also=[[floats(6)]], min_shapes=[(3,)], max_shapes=[(6,)])
    assert "to be at most 6" in refusal(lambda x: module(x), x, min_shapes=[(3,)], max_shapes=[(7,)])
    assert not torch2trt.check(program, [on_device(x)], min_shapes=[(2,)], max_shapes=[(6,)])
    if hasattr(torch.export, "unflatten"):
        module = torch.export.unflatten(program)
        assert not torch2trt.check(module, [on_device(x)], min_shapes=[(3,)], max_shapes=[(7,)])


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="the pass needs oneDNN")
def test_operations_that_only_torchscript_can_run_are_refused():
    program = torch.jit.optimize_for_inference(torch.jit.script(nn.Conv2d(2, 3, 1).eval()))
    assert "cannot follow TorchScript's prim::" in torch2trt.check(program, [floats(1, 2, 4, 4).cpu()]).text


@pytest.mark.skipif(torch.__version__ < "2.3", reason="a Dim has arithmetic from torch 2.3")
def test_exported_relations_between_axes_are_checked_on_each_call():
    class Both(nn.Module):
        def forward(self, x, y):
            return x + 1, y + 1

    half = torch.export.Dim("half", max=8)
    program = exported(Both(), floats(4), floats(2), shapes=[{0: 2 * half}, {0: half}])
    inputs = on_device([floats(4), floats(2)])
    run = runner(torch2trt.torch2trt(program, inputs, min_shapes=[(4,), (2,)], max_shapes=[(16,), (8,)]))
    x, y = on_device([floats(6), floats(3)])
    assert_same(run(x, y), (x + 1, y + 1), 0)
    for lengths in [(7, 3), (6, 4)]:
        with pytest.raises(ValueError, match="input_0"):
            run(*on_device([floats(length) for length in lengths]))


@pytest.mark.skipif(not hasattr(getattr(torch.export, "Dim", None), "AUTO"), reason="Dim.AUTO is from torch 2.5")
def test_what_an_export_assumed_of_a_size_is_checked_on_each_call():
    class Even(nn.Module):
        def forward(self, x):
            with torch.no_grad():
                return -x if x.shape[0] % 3 == 1 else x * 2

    program, x = exported(Even(), floats(5), shapes=[{0: torch.export.Dim.AUTO}]), on_device(floats(5))
    run = runner(torch2trt.torch2trt(program, [x], **LENGTHS))
    assert_same(run(x[:3]), x[:3] * 2, 0)
    if hasattr(program.module(), "_guards_fn"):  # earlier versions keep no such assumption
        with pytest.raises(ValueError, match="input_0"):
            run(x[:4])


def test_arithmetic_that_capture_cannot_follow_is_not_frozen():
    def waving(x):
        return x * int(math.sin(x.size(0)) > 0)  # the same at 2, 3 and 9

    assert_points_at(refusal(torch.jit.script(waving), floats(3), **LENGTHS), "math.sin")


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_scripted_transformer_leaves_its_fused_path(norm_first):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(8, 2, 6, batch_first=True, norm_first=norm_first)
            self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
            for weight in self.parameters():
                nn.init.normal_(weight, std=0.5)

        def forward(self, x):
            x = self.layer(x)
            return self.attention(x, x, x)

    assert_matches_eager(torch.jit.script(Encoder().eval()), floats(2, 3, 8), tolerance=1e-4)


@pytest.mark.parametrize("form", ["scripted", "exported"])
def test_arguments_by_name(form):
    if form == "exported" and torch.__version__ < "2.3":
        pytest.skip("torch's own module() takes no names yet")

    class Difference(nn.Module):
        def forward(self, x, other):
            return x - other

    named = on_device({"x": floats(3), "other": floats(3)})
    program = torch.jit.script(Difference()) if form == "scripted" else torch.export.export(Difference(), (), named)
    converted = torch2trt.torch2trt(program, named)
    assert_same(runner(converted)(other=named["x"], x=named["other"]), named["other"] - named["x"], 0)
    assert torch2trt.verify(program, converted, named)
