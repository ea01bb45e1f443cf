"""Gives exported repositories to a real Triton Inference Server, on loopback. .ci/run runs it, and ./test does not.

The server is the one in nvidia-pytriton, which has no TensorRT backend. A backend of that name, written in Python,
answers with the models' NumPy twins. So all but the plan itself is loaded as it was exported.
"""

import contextlib
import json
import os
import platform
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pytest
import torch

import torch2trt

pytestmark = [
    pytest.mark.skipif(platform.machine() != "x86_64", reason="has been tried only with the server for x86-64"),
    pytest.mark.skipif(not (3, 9) <= sys.version_info < (3, 13), reason="the server's packages lack this Python"),
    pytest.mark.filterwarnings("ignore:This engine is for", "ignore:In Triton", "ignore:Triton will not join"),
]
PACKAGES = "nvidia-pytriton==0.7.0", "numpy==1.26.4"  # with NumPy 2, this server takes every tensor for empty
PYTHON = "{}.{}".format(*sys.version_info)
INSTALLED = Path(__file__).resolve().parents[1] / ".venv-triton" / "-".join([PYTHON, *PACKAGES])
LOOPBACK = "127.0.0.1"
BACKEND = """
import numpy as np
import triton_python_backend_utils as triton

def peak(x):
    return {"output_0": np.maximum(x, 0).max(1), "output_1": np.maximum(x, 0)}

def picker(x, at):
    is_out = ((at < -len(x)) | (at >= len(x))).any()
    return {
        "output_0": x[at % len(x)],
        "output_1": x[np.argsort(x <= 0, kind="stable")],
        "output_lengths": np.array([(x > 0).sum()]),
        "indices_out_of_range": np.array([is_out]),
    }

class TritonPythonModel:
    def initialize(self, arguments):
        import json
        self.function = globals()[arguments["model_name"]]
        outputs = json.loads(arguments["model_config"])["output"]
        self.dtypes = {y["name"]: triton.triton_string_to_numpy(y["data_type"]) for y in outputs}

    def execute(self, requests):
        results = [self.function(*(x.as_numpy() for x in sorted(r.inputs(), key=lambda x: x.name()))) for r in requests]
        return [
            triton.InferenceResponse([triton.Tensor(name, y[name].astype(kind)) for name, kind in self.dtypes.items()])
            for y in results
        ]
"""


def peak(x):
    return x.relu().amax(1), x.relu()


def picker(x, at):
    return x[at], x[x > 0]


def converted(model, *inputs, **options):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch2trt.torch2trt(model, [x.to(device) for x in inputs], plugins=False, **options)


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    """The server's command. Its package is installed once, with NumPy and none of its other dependencies."""
    if not INSTALLED.is_dir():
        INSTALLED.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=INSTALLED.parent) as scratch:
            pip = sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--target"
            subprocess.run([*pip, f"{scratch}/new", *PACKAGES], check=True)
            Path(scratch, "new").rename(INSTALLED)
    home, backends = INSTALLED / "pytriton" / "tritonserver", tmp_path_factory.mktemp("backends")
    stub = home / "python_backend_stubs" / PYTHON / "triton_python_backend_stub"
    shutil.copy(stub, home / "backends" / "python")  # where the package's own launcher puts it
    (backends / "python").symlink_to(home / "backends" / "python")
    (backends / "tensorrt").mkdir()
    (backends / "tensorrt" / "model.py").write_text(BACKEND)
    return [home / "bin" / "tritonserver", f"--backend-directory={backends}", "--disable-auto-complete-config"]


class Server:
    def __init__(self, port):
        self.port = port

    def ask(self, path, body=None):
        with contextlib.closing(HTTPConnection(LOOPBACK, self.port, timeout=60)) as connection:
            connection.request("GET" if body is None else "POST", f"/v2/{path}", body)
            return json.loads(connection.getresponse().read() or "{}")

    def infer(self, model, *arrays):
        """The outputs by name, or the error's text."""
        inputs, data = [], b"".join(x.tobytes() for x in arrays)
        for number, x in enumerate(arrays):
            kind = "FP32" if x.dtype == np.float32 else x.dtype.name.upper()
            size = {"binary_data_size": x.nbytes}
            inputs.append({"name": f"input_{number}", "shape": x.shape, "datatype": kind, "parameters": size})
        header = json.dumps({"inputs": inputs}).encode()
        with contextlib.closing(HTTPConnection(LOOPBACK, self.port, timeout=60)) as connection:
            lengths = {"Inference-Header-Content-Length": str(len(header))}
            connection.request("POST", f"/v2/models/{model}/infer", header + data, lengths)
            answer = json.loads(connection.getresponse().read())
        return answer.get("error") or {y["name"]: np.reshape(y["data"], y["shape"]) for y in answer["outputs"]}


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


@contextlib.contextmanager
def serving(triton, repository, log):
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        port = probe.getsockname()[1]
    others = [f"--allow-{service}=false" for service in ("grpc", "metrics", "sagemaker", "vertex-ai")]
    only_loopback = f"--http-address={LOOPBACK}", f"--http-port={port}", *others
    libraries = sysconfig.get_config_var("LIBDIR"), os.environ.get("LD_LIBRARY_PATH")
    python = {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
        "PYTHONHOME": sys.base_prefix,
    }
    command = [*triton, f"--model-repository={repository}", "--exit-on-error=false", *only_loopback]
    with open(log, "w") as file:
        # Its Python ignores PYTHONPATH, and finds NumPy in the current folder first.
        process = subprocess.Popen(command, stdout=file, stderr=file, cwd=INSTALLED, env={**os.environ, **python})
    try:
        deadline = time.monotonic() + 120
        while "Started HTTPService" not in log.read_text() or not is_listening(port):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield Server(port)
    finally:
        process.terminate()
        process.wait(60)


@pytest.fixture(scope="module")
def server(triton, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    first, second = (converted(peak, torch.randn(2, 3), max_batch_size=batch) for batch in (4, 6))
    first.export(repository, triton="peak")
    for name in ("peak", "peak_checked"):
        config = repository / name / "config.pbtxt"
        waiting = "dynamic_batching { max_queue_delay_microseconds: 5000000 }"  # until a batch is full
        config.write_text(config.read_text().replace("dynamic_batching {}", waiting))
    second.export(repository, triton="peak")
    converted(picker, torch.randn(4), torch.tensor([0, 1], dtype=torch.int32)).export(repository, triton="picker")
    broken = first.export(repository, triton="broken", triton_checks=False) / "config.pbtxt"
    broken.write_text(broken.read_text().replace("dims: [3]", "dims: []"))
    with serving(triton, repository, tmp_path_factory.mktemp("log") / "triton.txt") as running:
        yield running


def test_the_newest_versions_load_and_a_wrong_config_does_not(server):
    states = {(model["name"], model.get("version")): model for model in server.ask("repository/index", "{}")}
    ready = {key for key, model in states.items() if model.get("state") == "READY"}
    assert ready == {("peak", "2"), ("peak_checked", "2"), ("picker", "1"), ("picker_checked", "1")}, states
    assert any(name == "broken" for name, _ in states)
    config = server.ask("models/peak/config")
    assert (config["platform"], config["max_batch_size"]) == ("tensorrt_plan", 6)
    assert config["dynamic_batching"]["max_queue_delay_microseconds"] == 5000000


@pytest.mark.parametrize("model", ["peak", "peak_checked"])
def test_requests_are_joined_and_each_gets_its_own_rows(server, model):
    def executions():
        return server.ask(f"models/{model}/stats")["model_stats"][-1]["execution_count"]

    requests, before = [torch.randn(rows, 3) for rows in (1, 2, 3)], executions()
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda x: server.infer(model, x.numpy()), requests))
    deadline = time.monotonic() + 60
    while executions() == before and time.monotonic() < deadline:  # Triton counts after it has answered
        time.sleep(0.05)
    assert executions() == before + 1
    for x, answer in zip(requests, answers):
        assert isinstance(answer, dict), answer
        np.testing.assert_allclose(answer["output_0"], peak(x)[0][:, None], rtol=1e-6)
        np.testing.assert_allclose(answer["output_1"], peak(x)[1], rtol=1e-6)


def test_the_checks_hold(server):
    assert "input_0 holds nan" in server.infer("peak_checked", np.full((6, 3), np.nan, np.float32))
    x, inside, outside = np.array([1, -2, 3, -4], np.float32), np.array([3, 0], np.int32), np.array([4, 0], np.int32)
    answer = server.infer("picker_checked", x, inside)
    assert isinstance(answer, dict), answer
    assert {name: y.tolist() for name, y in answer.items()} == {"output_0": [-4, 1], "output_1": [1, 3]}
    assert server.infer("picker_checked", -abs(x), inside)["output_1"].shape == (0,)
    assert "An index is out of range" in server.infer("picker_checked", x, outside)
    assert server.infer("picker", x, outside)["indices_out_of_range"].tolist() == [1]
