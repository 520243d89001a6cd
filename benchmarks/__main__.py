"""Run the benchmarks: ``python -m benchmarks [workload ...]``.

A workload is a file in ``workloads/``. It yields rows from ``jobs()``, or prints a table of its
own from ``report()``. Each runs in a new process, so that its first call pays for compiling.
"""

import importlib
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import HEADER, run

FOLDER = Path(__file__).parent / "workloads"


def is_report(name):
    return "\ndef report(" in (FOLDER / f"{name}.py").read_text()


def main(arguments):
    if arguments[:1] == ["--here"]:
        module = importlib.import_module(f"benchmarks.workloads.{arguments[1]}")
        if is_report(arguments[1]):
            return module.report()
        for job in module.jobs():
            print(run(job), flush=True)
        return 0
    known = sorted(path.stem for path in FOLDER.glob("*.py"))
    if set(arguments) - set(known):
        return f"Choose workloads from: {', '.join(known)}"
    names, status = sorted(arguments or known, key=is_report), 0
    if not is_report(names[0]):
        print(HEADER, flush=True)
    for name in names:
        if is_report(name):
            print(f"\n{name}:\n", flush=True)
        status |= subprocess.call([sys.executable, "-m", "benchmarks", "--here", name])
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
