"""Times torch2trt beside its peers, after checking each result. A run that was stopped goes on where it was."""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import select
import shutil
import signal
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import report
from workloads import COMPILED, PEERS, WORKLOADS

HERE = Path(__file__).resolve().parent
TURNS, SAMPLING_SECONDS = 5, 0.01
# NVIDIA's package has our name, so it needs a process of its own. Those not named here share ours.
PROCESSES = {
    **dict.fromkeys(COMPILED, "compiler"),
    **dict.fromkeys(("ONNX", "ONNX graph"), "ONNX"),
    "upstream": "upstream",
    "beside a thread": "threaded",
}
SHARED_CACHES = {"threaded": "ours", "upstream": "ONNX"}  # so that both get the same kernels
WEIGHED = ("torch2trt", "ONNX", "upstream")  # each is the first in its process
PROFILED = ("torch2trt", "ONNX graph", "torch.compile")
BUILT_ON = {"ONNX graph": "ONNX", **dict.fromkeys(("engine", "unchecked", "beside a thread"), "torch2trt")}
# It is saved with the figures, so that the page describes the run that they came from.
METHOD = [
    "The torch2trt column is the default call, with every default check on. The plugin library is built beforehand.",
    "A whole model has random weights. torch2trt gets it in float32, with `fp16_mode=True`. The peers get a `.half()` "
    "model and half inputs, which for PyTorch are channels-last.",
    "As after training, SegFormer's biases are not 0, and the residual branches of DeepLabV3 and LR-ASPP are damped. "
    "DeepLabV3's pooled branch has no norm. Otherwise some inputs take their values out of half's range, and "
    "[layers may stay in float32](../reference/limits.md#input-values).",
    "The peers leave YOLOv8n's threshold and NMS to PyTorch. All take the 1,000 best boxes, of which 500 pass.",
    "NVIDIA's torch2trt takes the U-Net, YOLOv8n and the transformers only by its `use_onnx`. So there it runs the "
    "ONNX route's engine.",
    "BERT-base's engines take every shape in its range, and are timed at one. For ONNX its mask is made by arithmetic, "
    "since TensorRT 8.5 cannot build the one that transformers exports.",
    "An error is the distance from eager float32's result. A model that errs more than twice as much as eager half "
    "misses its speed target too.",
    "Each first build runs alone in a new process, with empty caches, and includes imports and the export. NVIDIA's "
    "torch2trt then reuses the ONNX route's kernel timings. The later conversions are in that same process, so they "
    "are spared several seconds of start-up. For other weights, each weight moves by about 1%.",
    "Peak memory is sampled every 10 ms: the process's resident memory, and all that is in use on the GPU. Running "
    "is measured in the process that converted, so it includes the builder's libraries.",
    "Each row is timed within one run, but rows may come from different runs.",
]


def gpu_bytes_in_use():
    """By every process, since TensorRT does not allocate through torch."""
    free, total = torch.cuda.mem_get_info()
    return total - free


class Worker:
    """One that fails, dies or takes too long costs only the step at hand, and is started again for the next."""

    def __init__(self, command, environment, patience, cache):
        self._command, self._environment, self._patience, self._process = command, environment, patience, None
        self.cache, self.ready, self.may_start = cache, set(), True

    def ask(self, *request, peak=None):
        """The list `peak` is kept at the most that `memory` has given while the worker is busy."""
        if self._process is None:
            if not self.may_start:
                raise RuntimeError("the run was stopped")
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self._process = subprocess.Popen(self._command, env=self._environment, **pipes)
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(request), file=self._process.stdin, flush=True)
        deadline, has_replied = time.monotonic() + self._patience, False
        while not has_replied and time.monotonic() < deadline:
            has_replied = select.select([self._process.stdout], [], [], SAMPLING_SECONDS if peak else self._patience)[0]
            if peak and self._process.poll() is None:
                peak[:] = map(max, peak, self.memory())
        line = self._process.stdout.readline() if has_replied else ""
        reason = "the process ended" if has_replied else f"no reply in {self._patience} s"
        reply = json.loads(line) if line else {"failed": reason}
        if "failed" in reply:  # after an error, CUDA may refuse all else
            self.stop()
        return reply

    def memory(self):
        """Host and GPU bytes. They are read from here, since a second thread in the worker would change its calls."""
        pages = int(Path(f"/proc/{self._process.pid}/statm").read_text().split()[1])
        return [pages * os.sysconf("SC_PAGE_SIZE"), gpu_bytes_in_use()]

    def stop(self):
        process, self._process, self.ready = self._process, None, set()
        if process is not None:
            process.kill()
            process.communicate()


def prepare(worker, name, contender, row):
    """Converts and checks, unless that is done."""
    facts = row[contender]
    if "failed" in row.get(BUILT_ON.get(contender), {}):  # or it would spend as long again on failing
        facts["failed"] = f"{BUILT_ON[contender]} failed"
    if "failed" in facts or (name, contender) in worker.ready:
        return
    start, before, is_weighed = time.perf_counter(), None, WORKLOADS[name].section == "model" and contender in WEIGHED
    is_first = is_weighed and contender != "upstream" and not ("seconds" in facts and worker.cache.exists())
    if is_first:  # a build that was stopped may have left some timings
        shutil.rmtree(worker.cache, ignore_errors=True)
    for step in ("load", "convert", "run", "check"):
        peak = worker.memory() if before and step != "check" else None
        reply = worker.ask(step, name, contender, peak=peak)
        seconds = reply.pop("seconds", None)
        facts.update(reply)
        if "failed" in reply:
            break
        if is_weighed and step == "load":
            before = worker.memory()
        if peak and (is_first or step == "run"):
            facts[f"{step}_bytes"] = {side: most - was for side, most, was in zip(("host", "gpu"), peak, before)}
        if peak and is_first and step == "convert":
            facts["seconds"] = {"first": seconds}
    else:
        worker.ready.add((name, contender))
    print(f"{name}, {contender}, took {time.perf_counter() - start:.0f} s:", facts, flush=True)


def load(worker, name, contender, row):
    worker.ask("load", name, contender)


def compile_or_load(worker, name, contender, row):
    """torch.compile works on the CPU. TensorRT times kernels, and beside others takes ten times as long."""
    (prepare if contender in COMPILED else load)(worker, name, contender, row)


def side_by_side(function, jobs):
    """Each job starts with its worker, which takes its own in order."""
    shares = [[job for job in jobs if job[0] is worker] for worker in {job[0] for job in jobs}]
    pool = ThreadPoolExecutor(max(len(shares), 1))
    try:
        list(pool.map(lambda share: [function(*job) for job in share], shares))
    finally:
        pool.shutdown(wait=False)  # a stopped run must get on to ending its workers


def time_in_turns(jobs):
    """Taking turns spreads any drift of the GPU's clock over all the contenders."""
    times = {contender: [] for _, _, contender, _ in jobs}
    for worker, name, contender, row in jobs * TURNS:
        prepare(worker, name, contender, row)  # if it was lost with its process
        if "failed" not in (facts := row[contender]):
            reply = worker.ask("clock", name, contender)
            times[contender] += reply.pop("times", [])
            facts.update(reply)
    for _, _, contender, row in jobs:
        if "failed" not in (facts := row[contender]):
            slow = statistics.quantiles(times[contender], n=10)[-1]
            facts.update(us=round(statistics.median(times[contender]), 2), us_90th=round(slow, 2))


def reopened(rows, name):
    """The row, with only what cannot be measured again once the builder has its timings."""
    row = next((row for row in rows if row["name"] == name), None)
    if row is None:
        rows.append(row := {"name": name, "section": WORKLOADS[name].section, "contenders": {}})
        rows.sort(key=lambda row: [*WORKLOADS].index(row["name"]))
    row["is_finished"] = False
    for contender, facts in row["contenders"].items():
        row["contenders"][contender] = {key: facts[key] for key in ("seconds", "convert_bytes") if key in facts}
    return row


def measure(worker_for, names, rows, save, at_once=False, keep_profile=None):
    """Fills in `rows`. `worker_for(name, contender)` is None for a contender that is left out."""
    chosen = {name: reopened(rows, name) for name in names}
    jobs = {
        name: [
            (worker, name, contender, row["contenders"])
            for contender in WORKLOADS[name].contenders
            if (worker := worker_for(name, contender))
        ]
        for name, row in chosen.items()
    }
    for _, _, contender, row in (job for own in jobs.values() for job in own):
        row.setdefault(contender, {})
    models = [name for name in names if WORKLOADS[name].section == "model"]
    for name, row in chosen.items():
        if at_once and [name] == models[:1]:
            side_by_side(compile_or_load, [job for model in models for job in jobs[model]])
        side_by_side(load, jobs[name])
        for job in jobs[name]:
            prepare(*job)
            save()
        time_in_turns(jobs[name])
        save()
        ours, worker = row["contenders"]["torch2trt"], worker_for(name, "torch2trt")
        if "us" in ours and [*ours.get("seconds", ())] == ["first"]:
            reply = worker.ask("convert_again", name, "torch2trt")
            ours.update({"failed again": reply["failed"]}) if "failed" in reply else ours["seconds"].update(reply)
        for each, _, contender, _ in jobs[name] if keep_profile and name in models else ():
            if contender in PROFILED and (name, contender) in each.ready:  # last, since it slows later launches
                keep_profile(name, contender, each.ask("profile", name, contender))
        row["is_finished"] = True
        save()
        shutil.rmtree(worker.cache / "torch2trt" / "engines", ignore_errors=True)  # they are large
        for worker, *_ in jobs[name] if name in models else ():
            worker.stop()


def read_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the figures and the builders' timings, and may be moved")
    parser.add_argument("--upstream", type=Path, help="a checkout of NVIDIA's torch2trt; left out if not given")
    parser.add_argument("--compile-python", default=sys.executable, help="a Python whose torch.compile works")
    parser.add_argument("--only", nargs="+", help="workloads with one of these texts in the name, or as the section")
    parser.add_argument("--again", action="store_true", help="measure finished rows too, but for their first builds")
    parser.add_argument("--patience", type=int, default=900, help="seconds after which a step has failed")
    parser.add_argument("--at-once", action="store_true", help="run torch.compile on all the models side by side")
    parser.add_argument("--profile", action="store_true", help="write the models' kernels' times to profiles.jsonl")
    parser.add_argument("--without", nargs="+", default=[], choices=PEERS, help="peers to leave out")
    options = parser.parse_args()
    texts = options.only or [""]
    options.names = [name for name, w in WORKLOADS.items() if w.section in texts or any(t in name for t in texts)]
    if options.upstream and not (options.upstream / "torch2trt" / "__init__.py").is_file():
        parser.error(f"{options.upstream} has no torch2trt package")
    if not options.names:
        parser.error(f"no workload has any of {options.only} in its name")
    if not torch.cuda.is_available():
        parser.error("a GPU is needed")
    return options


class Workers(contextlib.AbstractContextManager):
    """Each model has new processes and its own caches, so that its first build and memory owe nothing to others."""

    def __init__(self, options, library):
        self._options, self._library, self._started = options, library, {}

    def __call__(self, name, contender):
        is_unwanted = {contender, BUILT_ON.get(contender)}.intersection(self._options.without)
        if is_unwanted or (contender == "upstream" and not self._options.upstream):
            return None
        is_model = name in WORKLOADS and WORKLOADS[name].section == "model"
        # A model's eager turns on cuDNN's search, as torch.compile does.
        process = "compiler" if is_model and contender == "eager" else PROCESSES.get(contender, "ours")
        key = re.sub(r"\W+", "-", name) if is_model else "operations", process
        if key not in self._started:
            self._started[key] = self._worker(*key)
        return self._started[key]

    def _worker(self, row, process):
        cache = self._options.folder.resolve() / "caches" / row / SHARED_CACHES.get(process, process)
        python = self._options.compile_python if process == "compiler" else sys.executable
        package = self._options.upstream.resolve() if process == "upstream" else HERE.parent
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(package), os.environ.get("PYTHONPATH")])),
            "TORCH2TRT_PLUGINS": self._library,
            "XDG_CACHE_HOME": str(cache),
        }
        return Worker([python, str(HERE / "worker.py")], environment, self._options.patience, cache)

    def __exit__(self, *error):
        for worker in self._started.values():
            worker.may_start = False
            worker.stop()


def still_to_do(options, rows):
    finished = {row["name"] for row in rows if row["is_finished"] and not options.again}
    for name in [name for name in options.names if name not in finished]:
        if missing := [package for package in WORKLOADS[name].needs if not importlib.util.find_spec(package)]:
            print(f"{name} is left out, since it needs {missing[0]}")
        else:
            yield name


def main():
    options = read_options()
    path = options.folder / report.RESULTS.name
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped. The same command goes on from here."))
    found = subprocess.run([sys.executable, "-m", "torch2trt.plugins", "path"], stdout=subprocess.PIPE, cwd=HERE.parent)
    if found.returncode:
        sys.exit(found.returncode)

    def save():
        path.with_suffix(".part").write_text(json.dumps(results, indent=1) + "\n")
        path.with_suffix(".part").replace(path)

    def keep_profile(name, contender, reply):
        with open(options.folder / "profiles.jsonl", "a") as file:
            print(json.dumps({"name": name, "contender": contender, **reply}), file=file)

    with Workers(options, found.stdout.decode().strip()) as worker_for:
        machine = worker_for("", "torch2trt").ask("machine")
        if "failed" in machine:
            sys.exit(machine["failed"])
        results = (
            json.loads(path.read_text()) if path.exists() else {"machine": machine, "method": METHOD, "workloads": []}
        )
        if results["machine"] != machine:
            sys.exit(f"{path} is from {results['machine']}, and this is {machine}. Name another folder.")
        options.folder.mkdir(parents=True, exist_ok=True)
        rows = results["workloads"]
        measure(
            worker_for, list(still_to_do(options, rows)), rows, save, options.at_once, options.profile and keep_profile
        )
    print(report.targets_table(rows))
    if failed := [row["name"] for row in rows if {"failed", "failed again"} & {*row["contenders"]["torch2trt"]}]:
        sys.exit(f"torch2trt failed on {failed}")


if __name__ == "__main__":
    main()
