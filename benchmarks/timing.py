"""The clocks. Each gives a list of microseconds for one call."""

import time

import torch

CALLS_PER_GRAPH, REPLAYS = 20, 10
WARM_UP, CALLS = 15, 60


def on_the_gpu(function, *inputs):
    """Under a CUDA graph, so that the host plays no part."""
    stream, graph, times = torch.cuda.Stream(), torch.cuda.CUDAGraph(), []
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        function(*inputs)
        with torch.cuda.graph(graph, stream=stream):
            for _ in range(CALLS_PER_GRAPH):
                function(*inputs)
        for _ in range(REPLAYS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()  # it keeps the GPU busy while the host launches the timed one
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) * 1000 / CALLS_PER_GRAPH)
    return times


def with_a_synchronise(function, *inputs):
    times = []
    for _ in range(WARM_UP + CALLS):
        start = time.perf_counter()
        function(*inputs)
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6)
    return times[WARM_UP:]


def in_a_row(function, *inputs):
    """The host works on each call while the GPU runs the last."""

    def calls():
        for _ in range(CALLS_PER_GRAPH):
            function(*inputs)

    return [total / CALLS_PER_GRAPH for total in with_a_synchronise(calls)]
