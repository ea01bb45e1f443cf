"""Runs the tests of capture and conversion on other versions of torch: by default every one from 2.1 to the newest.

Each version gets an environment in .venv-torch/, with torchvision where there is one for it. It comes from conda-forge,
or from pip where that lacks the version. Delete .venv-torch/newest to look for a newer one. Arguments after -- go to
pytest, and paths among them take the place of the usual tests.
"""

import argparse
import re
import subprocess
import sys
import time

from environment import CPU_INDEX, ROOT, RUNNER, Environment, add_tensorrt, is_reachable, say

OLDEST_MINOR, NEWEST_KNOWN = 1, "2.14"
PYTHON = "python=3.10"  # JetPack 6's. Old versions of torch work only in part on the newest Python that has them
TOPICS = {
    "capture": (
        "torch_versions",
        "capture",
        "hidden_state",
        "outside_state",
        "rare_branches",
        "no_harm",
        "python_on_sizes",
        "saved_programs",
    ),
    "rewrite": ("counts",),
    "converters": ("converters",),
    "numerics": ("full_float32",),
}
TESTS = " ".join(f"tests/{folder}/test_{topic}.py" for folder, topics in TOPICS.items() for topic in topics)


def version_name(text):
    if text != "newest" and not re.fullmatch(r"2\.[1-9]\d*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a version such as 2.5 nor the word newest")
    return text


def create(environment, version):
    if version == "newest":  # with torchvision, which comes out later, the solver would settle for an older torch
        torch, torchvision, python, numpy = f">={NEWEST_KNOWN}", [], [], "numpy"
    else:
        minor = int(version.split(".")[1])
        torch, torchvision = f"=={version}.*", [f"torchvision=0.{minor + 15}.*=cpu*"]
        python, numpy = [PYTHON] if minor <= 5 else [], "numpy<2" if minor < 3 else "numpy"
    for libraries in [torchvision, []] if torchvision else [[]]:
        if environment.create_from_conda_forge(f"pytorch{torch}[build=cpu*]", *libraries, *python, numpy):
            return
    say(f"Found no torch{torch} on conda-forge, so using pip.")
    if not environment.create_from_conda_forge(PYTHON):
        environment.create_venv(inherits=False)
    index = ["--index-url", CPU_INDEX] if is_reachable(f"{CPU_INDEX}/torch/") else []
    environment.require(*index, f"torch{torch}", *(["torchvision"] if torchvision else []), numpy)


def prepared(version):
    """The environment, and the version of torch that it has."""
    environment = Environment(ROOT / ".venv-torch" / version)
    if not environment.python.exists() or environment.missing("torch"):
        say(f"Making {environment.folder}.")
        create(environment, version)
    add_tensorrt(environment)
    environment.complete(RUNNER)
    environment.add_checkout()
    return environment, environment.ask("import importlib.metadata as m; print(json.dumps(m.version('torch')))")


def all_versions():
    newest_minor = int(prepared("newest")[1].split(".")[1])
    return [*(f"2.{minor}" for minor in range(OLDEST_MINOR, newest_minor)), "newest"]


def run(version, pytest_arguments):
    """Whether the tests passed, and a line for the summary."""
    started = time.monotonic()
    try:
        environment, installed = prepared(version)
    except SystemExit as reason:
        return False, f"torch {version}: NOT RUN. {reason}"
    say(f"Testing on torch {installed}.")
    command = [str(environment.python), "-m", "pytest", "-q", "-n", "2", "-o", f"testpaths={TESTS}", *pytest_arguments]
    passed = subprocess.run(command, cwd=ROOT).returncode == 0
    note = ", with no torchvision for NMS" if environment.missing("torchvision") else ""
    return passed, f"torch {installed}: {'passed' if passed else 'FAILED'} in {time.monotonic() - started:.0f} s{note}"


def main():
    own, pytest_arguments = sys.argv[1:], []
    if "--" in own:
        own, pytest_arguments = own[: own.index("--")], own[own.index("--") + 1 :]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", nargs="*", type=version_name, help="such as 2.5, or newest")
    versions = parser.parse_args(own).versions or all_versions()
    outcomes = [run(version, pytest_arguments) for version in versions]
    print("\n".join(line for _, line in outcomes))
    sys.exit(not all(passed for passed, _ in outcomes))


if __name__ == "__main__":
    main()
