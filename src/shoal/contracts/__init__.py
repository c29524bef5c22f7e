"""Checks that each private behaviour which Shoal borrows from another library still holds.

A *contract* is a public function of `of_torch/*.py` or `of_libraries.py`, which raises if it is
broken. `shoal doctor` and the tests both run them through `run_contracts`.
"""

import os
import secrets
import subprocess
import sys

HOLDS, SKIPPED, BROKEN = "holds", "skipped", "broken"
_SECONDS = 600
# Not the job's variables, or the libraries would wait for its other processes.
_INHERITED = ("PATH", "PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "HOME", "USER", "TMP", "TEMP")
_FOR_THE_SYSTEM = ("LD_", "DYLD_", "SYSTEMROOT")


def run_contracts(*python: str) -> dict[str, str]:
    """For each contract: "holds", or "skipped: " or "broken: " and the reason.

    They run on the CPU and in a new process, because they patch torch, and one could crash.
    `python` is the interpreter's arguments, for a test that changes a library first.
    """
    prefixes = _INHERITED + _FOR_THE_SYSTEM
    variables = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
    variables |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    variables["SHOAL_SECRET"] = secrets.token_hex(16)
    command = [sys.executable, *(python or ("-m", "shoal.contracts"))]
    try:
        done = subprocess.run(command, env=variables, capture_output=True, timeout=_SECONDS)
        output, failure = done.stdout, done.returncode and f"exit status {done.returncode}"
        failure = failure and f"{failure} ({done.stderr.decode(errors='replace')[-200:].strip()})"
    except subprocess.TimeoutExpired as error:
        output, failure = error.stdout or b"", f"no end after {_SECONDS} s"
    lines = [line.partition("\t") for line in output.decode(errors="replace").splitlines()]
    results = {name: outcome for name, tab, outcome in lines if tab}
    if failure:  # A name is printed before its contract runs, so the last one is at fault.
        results[next(reversed(results), "starting")] = f"{BROKEN}: {failure}"
    return results
