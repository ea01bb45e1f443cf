"""Replaying a CUDA graph must change nothing but the speed."""

import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import torch2trt
from support import Net, assert_same, convert, floats
from support.threads import repeating
from torch2trt._runtime import cuda, graphs

WARM_UP = 30
NEIGHBOURS = {
    "sleeps": lambda: time.sleep(0.03),
    "synchronises": lambda: (torch.ones(9, device="cuda").sum().item(), torch.cuda.synchronize()),
    "is a camera": lambda: (time.sleep(0.002), torch.ones(99999).cuda().mul(2), torch.cuda.synchronize()),
    "frees memory": lambda: (time.sleep(0.001), torch.empty(1 << 24, device="cuda").numel(), torch.cuda.empty_cache()),
    "synchronises by itself": lambda: (torch.ones(9, device="cuda"), cuda.call("cuCtxSynchronize")),
}


class TestWhenToCapture:
    @pytest.fixture(autouse=True)
    def with_no_gpu(self, monkeypatch):
        self.captures, self.graphs = [], graphs.Graphs()
        graph = SimpleNamespace(launch=lambda stream: True)
        monkeypatch.setattr(graphs, "_Graph", lambda enqueue: self.captures.append(enqueue) or graph)

    def is_replayed(self, address):
        return self.graphs.replay((address,), 0) or bool(self.graphs.capture_if_due((address,), print, True))

    @pytest.mark.parametrize("count", [16, 24, 100])
    def test_many_addresses_in_turn_cost_few_captures(self, count):
        assert [self.is_replayed(-1) for _ in range(5)] == [False, False, False, True, True]
        for number in range(20000):
            self.is_replayed(number % count)
        assert len(self.captures) < 30
        assert count > 16 or all(map(self.is_replayed, range(count)))

    def test_a_loop_is_soon_replayed_whatever_came_before(self):
        for number in range(100 * 30):
            self.is_replayed(number // 30)
        assert len(self.graphs._graphs) == 16
        assert sum(self.is_replayed(-1 - number % 2) for number in range(100)) >= 52


@pytest.fixture(scope="module")
def pair():
    def forward(x, convolution):
        scores = convolution(x)
        return scores.flatten(1), (x > 0).int().argmax(1), x[:, :1].clone()

    model = Net(forward, convolution=nn.Conv2d(3, 4, 1)).cuda().requires_grad_(False)
    return model, convert(model, floats(2, 3, 8, 8), max_batch_size=4).state_dict()


@pytest.fixture
def model(pair):
    return pair[0]


@pytest.fixture
def converted(pair):
    module = torch2trt.TRTModule()
    module.load_state_dict(pair[1])
    return module


def count_graphs(module):
    return len(module._executor._graphs._graphs)


def image(batch=2):
    return floats(batch, 3, 8, 8).cuda()


def warmed_up(module, x):
    for _ in range(WARM_UP):
        module(x)
    return module


@pytest.mark.gpu
class TestOnAGpu:
    def test_new_values_at_several_addresses_and_shapes(self, model, converted):
        for batch in (2, 4, 1):
            buffers = [image(batch) for _ in range(3)]
            for x in buffers * 60:
                torch.testing.assert_close(converted(x.normal_()), model(x))
            assert count_graphs(converted) >= len(buffers)

    @pytest.mark.parametrize("work", NEIGHBOURS)
    def test_beside_a_thread_that_it_must_not_disturb(self, model, converted, work):
        with repeating(NEIGHBOURS[work]):
            for batch in (2, 4, 1) * 4:
                x = image(batch)
                assert_same(warmed_up(converted, x)(x.normal_()), model(x), 1e-5)
            for _ in range(3000):
                converted(x)
        assert count_graphs(converted) or work not in ("sleeps", "synchronises", "is a camera")

    def test_results_are_fresh(self, model, converted):
        x = image()
        assert count_graphs(warmed_up(converted, x))
        kept = [(converted(x.normal_()), x.clone()) for _ in range(20)]
        for got, given in kept:
            assert_same(got, model(given), 1e-5)

    def test_a_replay_runs_on_the_callers_stream(self, model, converted):
        x, later = image(), image()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            count = count_graphs(warmed_up(converted, x))
            torch.cuda._sleep(10**8)
            assert_same(converted(x.copy_(later)), model(later), 1e-5)
        assert count_graphs(converted) == count > 0

    def test_results_belong_to_the_mode_of_their_own_call(self, converted):
        x = image()
        with torch.inference_mode():
            assert all(y.is_inference() for y in warmed_up(converted, x)(x))
        assert not any(y.is_inference() for y in converted(x))

    def test_inside_the_callers_capture(self, model, converted):
        x, graph = image(), torch.cuda.CUDAGraph()
        assert count_graphs(warmed_up(converted, x))
        with torch.cuda.graph(graph):
            for _ in range(5):
                got = converted(x)
        for _ in range(3):
            x.normal_()
            graph.replay()
            assert_same(got, model(x), 1e-5)
            assert_same(converted(x), model(x), 1e-5)

    def test_wrong_inputs_are_still_named(self, converted):
        x = image()
        warmed_up(converted, x)
        with pytest.raises(TypeError, match="is int32"):
            converted(x.view(torch.int32))
        with pytest.raises(ValueError, match="has the shape"):
            converted(x.view(2, 3, 4, 16))
        with pytest.raises(TypeError, match="must be a tensor"):
            converted(None)
        with pytest.raises(TypeError, match="takes 1 positional"):
            converted(x, x)

    def test_the_switch(self, converted):
        foreign, x = torch2trt.TRTModule(converted.engine.serialize()), image()
        converted.cuda_graphs = False
        assert count_graphs(warmed_up(converted, x)) == count_graphs(warmed_up(foreign, x)) == 0
        foreign.cuda_graphs = True
        assert count_graphs(warmed_up(foreign, x))

    def test_a_profiler_sees_every_call(self, converted):
        class Profiler(torch2trt.trt.IProfiler):
            def report_layer_time(self, name, milliseconds):
                reports.append(name)

        reports, x, profiler = [], image(), Profiler()
        warmed_up(converted, x).context.profiler = profiler
        warmed_up(converted, x)
        assert reports.count(reports[-1]) == WARM_UP

    def test_a_capture_that_fails_costs_only_speed(self, model, converted, monkeypatch):
        x = image()
        converted(x)
        monkeypatch.setattr(converted._executor, "_record", lambda *_: cuda.call("cuCtxSynchronize"))
        assert_same(warmed_up(converted, x)(x.normal_()), model(x), 1e-5)
        assert count_graphs(converted) == 0
