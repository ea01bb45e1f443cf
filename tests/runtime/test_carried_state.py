"""A `TRTModule` with state: calls, copies, checkpoints and exports."""

import copy
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from support import DEVICE, Net, as_module, assert_same, convert
from support.stepping import evaluated_calls
from torch2trt import TRTModule
from torch2trt._cli import saved
from torch2trt._runtime.state import State

pytestmark = [pytest.mark.backend, pytest.mark.filterwarnings("ignore:This engine is for")]


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.tensor([1.0, 2.0, 3.0]))
        self.register_buffer("calls", torch.zeros(1, dtype=torch.int64))

    def forward(self, x, place):
        self.total += x.relu()
        self.calls += 1
        return self.total, self.total[place]


@pytest.fixture(scope="module")
def original():
    with torch.inference_mode():  # whose tensors no later call could write to
        return convert(model_of_normal_tensors(), *call())


@torch.inference_mode(False)
def model_of_normal_tensors():
    return as_module(Tally())


@pytest.fixture
def tally(original):
    with evaluated_calls(lambda: [original]):
        yield copy.deepcopy(original)


def call(place=0):
    return torch.ones(3, device=DEVICE), torch.tensor([place], device=DEVICE)


def assert_has_made(module, calls):
    want = {"total": torch.tensor([1.0, 2.0, 3.0]) + calls, "calls": torch.tensor([calls])}
    assert_same(module.get_state(), {name: x.to(DEVICE) for name, x in want.items()}, 0)


def test_the_state_can_be_read_set_and_reset(tally):
    first, _ = tally(*call())
    earlier = tally.get_state()
    tally.get_state()["total"].zero_()  # what was read is not the state itself
    x, place = call()
    tally(x, place=place)
    assert_has_made(tally, 2)
    tally.set_state({name: value.cpu() for name, value in earlier.items()})
    assert_has_made(tally, 1)
    tally.reset_state()
    assert_has_made(tally, 0)
    assert first.tolist() == [2, 3, 4]
    assert "state total: float32[3]" in repr(tally)


def test_what_raises_leaves_the_state_as_it_was(tally):
    x, place = call()
    tally(x, place)
    tally.check_inputs(x, place)
    for attempt, kind, text in [
        (lambda: tally(*call(3)), IndexError, "out of range"),
        (lambda: tally(x * torch.nan, place), ValueError, "holds nan"),
        (lambda: tally(x[:2], place), ValueError, "shape"),
        (lambda: tally(x), TypeError, r"takes 2 positional argument\(s\), but was given 1"),
        (lambda: tally.set_state({"total": x, "calls": x}), ValueError, r"calls must be int64\[1\], not float32\[3\]"),
        (lambda: tally.set_state({"total": x, "sum": x}), ValueError, "no tensor named 'sum'"),
        (lambda: tally.set_state({"total": 0}), TypeError, "must be a tensor"),
        (lambda: tally.set_state([x]), TypeError, "must be a dict"),
    ]:
        with pytest.raises(kind, match=text):
            attempt()
        assert_has_made(tally, 1)


def test_each_copy_goes_on_by_itself_and_resets_to_the_conversions_state(tally, tmp_path):
    tally(*call())
    tally.save(tmp_path / "tally.pth")
    outer = nn.Sequential(TRTModule())
    outer.load_state_dict(nn.Sequential(tally).state_dict())
    twins = copy.deepcopy(tally), pickle.loads(pickle.dumps(tally)), TRTModule.load(tmp_path / "tally.pth"), outer[0]
    for twin in twins:
        twin(*call())
        assert_has_made(twin, 2)
        twin.reset_state()
        assert_has_made(twin, 0)
    assert_has_made(tally, 1)


def test_a_checkpoint_has_a_version_of_its_own_and_a_checksum_of_its_state(tally):
    checkpoint = tally.state_dict()
    assert checkpoint["format_version"] == 6
    for key in ("state", "initial_state"):
        damaged = copy.deepcopy(checkpoint)
        damaged[key]["total"][1] += 1
        with pytest.raises(RuntimeError, match="do not match its checksum"):
            tally.load_state_dict(damaged)


def test_threads_lose_no_step(tally):
    with ThreadPoolExecutor(4) as pool:
        totals = list(pool.map(lambda _: float(tally(*call())[1]), range(40)))
    assert sorted(totals) == list(range(2, 42))


def test_an_export_describes_the_state_and_has_its_first_values(tally, tmp_path):
    tally(*call())
    folder = tally.export(tmp_path, triton="tally")
    manifest = json.loads((folder / "manifest.json").read_text())
    data = (folder / manifest["initial_state"]).read_bytes()
    inputs, outputs = ({tensor["name"]: tensor for tensor in manifest[side]} for side in ("inputs", "outputs"))
    found = {}
    for kept in manifest["state"]:
        assert outputs[kept["output"]]["role"] == "state"
        assert all(f'name: "{kept[side]}"' in (folder / "config.pbtxt").read_text() for side in ("input", "output"))
        own = data[kept["offset"] :][: kept["bytes"]]
        found[kept["name"]] = np.frombuffer(own, inputs[kept["input"]]["torch_dtype"]).tolist()
    assert found == {"total": [1, 2, 3], "calls": [0]}
    assert saved.read(folder).format_version == 3
    convert(torch.neg, torch.ones(3)).export(tmp_path, triton="tally")
    assert not (folder / manifest["initial_state"]).exists()


@pytest.mark.gpu
def test_the_state_survives_cuda_graphs_streams_and_profiling(tally):
    arguments, streams = call(), [torch.cuda.Stream(), torch.cuda.Stream()]
    tally.cuda_graphs = True
    for _ in range(20):
        tally(*arguments)
    assert tally.profile(*arguments).layers
    assert_has_made(tally, 20)
    for stream in streams * 5:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(1_000_000)
            tally(*arguments)
    assert_has_made(tally, 30)


def test_the_callers_own_graph_is_refused_where_eager_shares_the_state(tally, monkeypatch):
    tally(*call())
    with monkeypatch.context() as patch, pytest.raises(ValueError, match=r"(?s)clone.*kept as self\.total"):
        patch.setattr(State, "_is_captured", lambda self: True)
        tally(*call())
    assert_has_made(tally, 1)


@pytest.mark.gpu
def test_each_replay_of_the_callers_own_graph_is_a_step():
    x, graph = torch.ones(3, device=DEVICE), torch.cuda.CUDAGraph()
    converted = convert(Net(lambda x, total: total.add_(x) * 2, total=torch.zeros(3)), x)
    converted(x)
    with torch.cuda.graph(graph):
        result = converted(x)
    converted.reset_state()
    for _ in range(3):
        graph.replay()
    assert_same([result, converted.get_state()["total"]], [x * 6, x * 3], 0)
