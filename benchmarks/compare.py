"""Times torch2trt beside its peers in one run, after checking each result. It needs the plugin library."""

import argparse
import json
import os
import select
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import report
from workloads import COMPILED, WORKLOADS

HERE = Path(__file__).resolve().parent
TURNS = 5


class Worker:
    """One that dies or takes too long costs only the step at hand, and is started again for the next."""

    def __init__(self, command, environment, patience):
        self._command, self._environment, self._patience, self._process = command, environment, patience, None

    def ask(self, *request):
        if self._process is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self._process = subprocess.Popen(self._command, env=self._environment, **pipes)
        print(json.dumps(request), file=self._process.stdin, flush=True)
        has_replied = select.select([self._process.stdout], [], [], self._patience)[0]
        if has_replied and (line := self._process.stdout.readline()):
            return json.loads(line)
        self.stop()
        return {"failed": "the process ended" if has_replied else f"no reply in {self._patience} s"}

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None


def measure(worker_for, names, at_once=False):
    """Gives each workload's row. `worker_for(name, contender)` is None for a contender that is left out."""
    entries = [(name, c) for name in names for c in WORKLOADS[name].contenders if worker_for(name, c)]
    facts = {}

    def prepare(chosen):
        for entry in chosen:
            start = time.perf_counter()
            facts[entry] = worker_for(*entry).ask("prepare", *entry)
            print(*entry, f"took {time.perf_counter() - start:.0f} s:", facts[entry], flush=True)

    # torch.compile works on the CPU. TensorRT's builder times kernels, so it has nothing beside it.
    early = [entry for entry in entries if at_once or entry[1] in COMPILED]
    shares = [[e for e in early if worker_for(*e) is worker] for worker in {worker_for(*e) for e in early}]
    with ThreadPoolExecutor(max(len(shares), 1)) as pool:
        list(pool.map(prepare, shares))
    for name in names:
        own = [entry for entry in entries if entry[0] == name]
        prepare(entry for entry in own if entry not in facts)
        # Those that were lost with their process.
        prepare(e for e in own if "failed" not in facts[e] and worker_for(*e).ask("is_ready", *e) is not True)
        time_in_turns(worker_for, {entry: facts[entry] for entry in own})
        yield {"name": name, "section": WORKLOADS[name].section, "contenders": {e[1]: facts[e] for e in own}}


def time_in_turns(worker_for, facts):
    """Taking turns spreads any drift of the GPU's clock over all the contenders."""
    times = {entry: [] for entry in facts}
    for entry in [*facts] * TURNS:
        if "failed" not in facts[entry]:
            reply = worker_for(*entry).ask("time", *entry)
            facts[entry].update(reply) if "failed" in reply else times[entry].extend(reply)
    for entry, samples in times.items():
        if "failed" not in facts[entry]:
            slow = statistics.quantiles(samples, n=10)[-1]
            facts[entry].update(us=round(statistics.median(samples), 2), us_90th=round(slow, 2))


def read_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--upstream", type=Path, help="a checkout of NVIDIA's torch2trt; left out if not given")
    parser.add_argument("--compile-python", default=sys.executable, help="a Python whose torch.compile works")
    parser.add_argument("--only", nargs="+", help="workloads with one of these texts in the name")
    parser.add_argument("--output", type=Path, default=report.RESULTS, help="the default also rewrites the docs")
    parser.add_argument("--patience", type=int, default=900, help="seconds after which a contender has failed")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the builders' timings for the next run")
    parser.add_argument("--at-once", action="store_true", help="build side by side, once --cache has the timings")
    options = parser.parse_args()
    options.names = [name for name in WORKLOADS if any(text in name for text in options.only or [""])]
    if options.upstream and not (options.upstream / "torch2trt" / "__init__.py").is_file():
        parser.error(f"{options.upstream} has no torch2trt package")
    if not options.names:
        parser.error(f"no workload has any of {options.only} in its name")
    if options.only and options.output == report.RESULTS:
        parser.error("--only needs --output, or the docs would lose their other rows")
    return options


def worker_key(name, contender):
    """NVIDIA's package has our name, so it needs a process of its own. Whole models compile side by side."""
    if contender in COMPILED and WORKLOADS[name].section == "model":
        return name
    if contender == "torch2trt" and "LR-ASPP" in name:
        return "ours, slow to build"
    return contender if contender in ("torch.compile", "ONNX", "upstream") else "ours"


def main():
    options, workers, rows = read_options(), {}, []
    found = subprocess.run([sys.executable, "-m", "torch2trt.plugins", "path"], stdout=subprocess.PIPE, cwd=HERE.parent)
    if found.returncode:
        sys.exit(found.returncode)

    def worker_for(name, contender):
        if contender == "upstream" and not options.upstream:
            return None
        python = options.compile_python if contender in COMPILED else sys.executable
        package = options.upstream.resolve() if contender == "upstream" else HERE.parent
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(package), os.environ.get("PYTHONPATH")])),
            "TORCH2TRT_PLUGINS": found.stdout.decode().strip(),
            "XDG_CACHE_HOME": str(options.cache.resolve() if options.cache else cache),
        }
        worker = Worker([python, str(HERE / "worker.py")], environment, options.patience)
        return workers.setdefault(worker_key(name, contender), worker)

    with tempfile.TemporaryDirectory() as cache:
        try:
            results = {"machine": worker_for("", "torch2trt").ask("machine"), "workloads": rows}
            for row in measure(worker_for, options.names, options.at_once):
                rows.append(row)  # an interrupted run leaves the rows that it has
                options.output.write_text(json.dumps(results, indent=1) + "\n")
        finally:
            for worker in workers.values():
                worker.stop()
    if options.output == report.RESULTS:
        report.write(results)
    if failed := [row["name"] for row in rows if "failed" in row["contenders"]["torch2trt"]]:
        sys.exit(f"torch2trt failed on {failed}")


if __name__ == "__main__":
    main()
