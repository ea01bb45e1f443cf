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


def measure(workers, names):
    """`workers` has one for each contender that takes part."""
    results = {name: {} for name in names}
    entries = [(name, c) for name in names for c in WORKLOADS[name].contenders if c in workers]

    def prepare(chosen):
        for name, contender in chosen:
            results[name][contender] = workers[contender].ask("prepare", name, contender)
            print(name, contender, results[name][contender], flush=True)

    # Builders time kernels, so they take turns. torch.compile works on the CPU, and goes on beside the small ones.
    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(prepare, [entry for entry in entries if entry[1] == "torch.compile"])
        rest = [entry for entry in entries if entry[1] != "torch.compile"]
        prepare(entry for entry in rest if WORKLOADS[entry[0]].section != "model")
        compiling.result()
    prepare(entry for entry in rest if WORKLOADS[entry[0]].section == "model")

    for name in names:
        times = {contender: [] for contender, facts in results[name].items() if "failed" not in facts}
        for _ in range(TURNS):  # taking turns spreads any drift of the GPU's clock over all of them
            for contender, samples in list(times.items()):
                reply = workers[contender].ask("time", name, contender)
                if "failed" in reply:
                    results[name][contender] = reply
                    del times[contender]
                else:
                    samples += reply
        for contender, samples in times.items():
            slow = statistics.quantiles(samples, n=10)[-1]
            results[name][contender].update(us=round(statistics.median(samples), 2), us_90th=round(slow, 2))
    return [{"name": name, "section": WORKLOADS[name].section, "contenders": results[name]} for name in names]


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
        ours = Worker(sys.executable, HERE.parent, environment)
        workers = dict.fromkeys(("torch2trt", "engine", "no plugins", "bare layers", "eager"), ours)
        workers["ONNX"] = Worker(sys.executable, HERE.parent, environment)
        workers["torch.compile"] = Worker(options.compile_python, HERE.parent, environment)
        if options.upstream:
            workers["upstream"] = Worker(sys.executable, options.upstream.resolve(), environment)
        names = [name for name in WORKLOADS if any(text in name for text in options.only)]
        results = {"machine": ours.ask("machine"), "workloads": measure(workers, names)}
        for worker in set(workers.values()):
            worker.process.communicate()
    options.output.write_text(json.dumps(results, indent=1) + "\n")
    if options.output == report.RESULTS:
        report.write(results)
    if failed := [row["name"] for row in results["workloads"] if "failed" in row["contenders"]["torch2trt"]]:
        sys.exit(f"torch2trt failed on {failed}")


if __name__ == "__main__":
    main()
