"""Times torch2trt beside its peers in one run, after checking each result. It needs the plugin library."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import report
from workloads import WORKLOADS

HERE = Path(__file__).resolve().parent
TURNS = 5


class Worker:
    def __init__(self, python, package_folder, environment):
        path = os.pathsep.join(filter(None, [str(package_folder), os.environ.get("PYTHONPATH")]))
        self.process = subprocess.Popen(
            [python, str(HERE / "worker.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **environment, "PYTHONPATH": path},
        )

    def ask(self, *command):
        print(json.dumps(command), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline() or '{"failed": "the process ended"}')


def measure(worker_for, names):
    """Gives each workload's row. `worker_for(name, contender)` is None for a contender that is left out."""
    entries = [(name, c) for name in names for c in WORKLOADS[name].contenders if worker_for(name, c)]
    facts = {}

    def prepare(chosen):
        for entry in chosen:
            facts[entry] = worker_for(*entry).ask("prepare", *entry)
            print(*entry, facts[entry], flush=True)

    # Builders time kernels, so whole models are built one at a time, with nothing beside them.
    early = [(name, c) for name, c in entries if c == "torch.compile" or WORKLOADS[name].section != "model"]
    shares = [[entry for entry in early if worker_for(*entry) is worker] for worker in {worker_for(*e) for e in early}]
    with ThreadPoolExecutor(max(len(shares), 1)) as pool:
        list(pool.map(prepare, shares))
    for name in names:
        own = [entry for entry in entries if entry[0] == name]
        prepare(entry for entry in own if entry not in facts)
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--upstream", type=Path, help="a checkout of NVIDIA's torch2trt; left out if not given")
    parser.add_argument("--compile-python", default=sys.executable, help="a Python whose torch.compile works")
    parser.add_argument("--only", nargs="+", default=[""], help="workloads with one of these texts in the name")
    parser.add_argument("--output", type=Path, default=report.RESULTS, help="the default also rewrites the docs")
    options = parser.parse_args()
    if options.upstream and not (options.upstream / "torch2trt" / "__init__.py").is_file():
        parser.error(f"{options.upstream} has no torch2trt package")
    if options.only != [""] and options.output == report.RESULTS:
        parser.error("--only needs --output, or the docs would lose their other rows")
    found = subprocess.run([sys.executable, "-m", "torch2trt.plugins", "path"], stdout=subprocess.PIPE, cwd=HERE.parent)
    if found.returncode:
        sys.exit(found.returncode)

    with tempfile.TemporaryDirectory() as cache:  # empty, so that a first conversion is one
        environment = {"XDG_CACHE_HOME": cache, "TORCH2TRT_PLUGINS": found.stdout.decode().strip()}
        workers = {}

        def worker_for(name, contender):
            if contender == "upstream" and not options.upstream:
                return None
            is_compiled = contender == "torch.compile"
            key = contender if is_compiled or contender in ("ONNX", "upstream") else "ours"
            key += name if is_compiled and WORKLOADS[name].section == "model" else ""  # they compile side by side
            if key not in workers:
                package = options.upstream.resolve() if contender == "upstream" else HERE.parent
                workers[key] = Worker(options.compile_python if is_compiled else sys.executable, package, environment)
            return workers[key]

        rows = []
        for row in measure(worker_for, [name for name in WORKLOADS if any(text in name for text in options.only)]):
            rows.append(row)
            results = {"machine": worker_for("", "torch2trt").ask("machine"), "workloads": rows}
            options.output.write_text(
                json.dumps(results, indent=1) + "\n"
            )  # so that an interrupted run leaves its rows
        for worker in workers.values():
            worker.process.communicate()
    if not rows:
        sys.exit(f"No workload has any of {options.only} in its name.")
    if options.output == report.RESULTS:
        report.write(results)
    if failed := [row["name"] for row in results["workloads"] if "failed" in row["contenders"]["torch2trt"]]:
        sys.exit(f"torch2trt failed on {failed}")


if __name__ == "__main__":
    main()
