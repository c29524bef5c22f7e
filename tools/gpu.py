"""`make gpu`: the CUDA tests and the benchmarks, on this machine's own Python and torch.

It needs no network and installs nothing into that Python. Packages that are missing come from the
folder that `make gpu-wheels` filled beforehand. Only the standard library is imported here.
"""

import argparse
import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
WHEELS, SITE = ROOT / ".wheels", ROOT / "build/gpu-site"
TOOLS = ["hypothesis", "pytest", "pytest-timeout", "pytest-xdist", "setuptools>=77"]
SCRIPTS, LAYERS = "tests/cuda/test_scripts.py", "tests/cuda/test_layers.py"
SECONDS = 450  # For everything, so that it ends within eight minutes.
SECONDS_TO_STOP = 5


class Part(NamedTuple):
    file: str  # Its output is added to this one.
    seconds: int  # It is stopped after so many.
    arguments: str  # Python's.


def plan(gpus: int, is_short: bool) -> list[Part]:
    """What says most about a GPU comes first. What there is no time for is left out."""

    def tests(seconds: int, which: str) -> Part:
        return Part("tests.txt", seconds, f"-m pytest -v -ra --tb=short {which}")

    turns = "--rounds 1 --seconds 0.01" if is_short else "--rounds 5 --seconds 0.15"
    train, cores = f"-m shoal bench train {turns} --no-memory", len(os.sched_getaffinity(0))
    on_gpus = f"{train} --device cuda -n {max(gpus, 2)} --model"
    models = ["transformer", "small-mlp", "llama", "resnet50", "resnet50 --local-batch-norm"]
    speeds = [Part("gpu-benchmarks.txt", 60, f"{on_gpus} {model}") for model in models if gpus]
    doctor = Part("machine.txt", 40, "-m shoal doctor --no-contracts")
    if is_short:
        on_cpus = Part("cpu-benchmarks.txt", 120, f"{train} -n 2 --model small-mlp")
        return [doctor, tests(120, f"{LAYERS} -k lstm"), *speeds[:1], on_cpus]

    parts = [
        doctor,
        tests(60, f"{SCRIPTS} -k shoal_run"),
        tests(100, f"{LAYERS} -n 2"),
        tests(60, "tests/cuda -n 3 -k shard"),
        *speeds[:2],
        tests(60, f"{SCRIPTS} -n 3 -k 'not shoal_run'"),
        tests(150, f"tests/cuda -n 3 --ignore {SCRIPTS} --ignore {LAYERS} -k 'not shard'"),
        Part("machine.txt", 90, "-m shoal doctor"),
        *speeds[2:],
    ]
    chosen = " ".join(f"--model {model}" for model in ["wide-mlp", "resnet", "llama", "tabular"])
    for n in [n for n in (16, 8, 4, 2) if n <= cores]:
        collectives = f"-m shoal bench collectives -n {n} --rounds 3 --seconds 0.02"
        parts += [
            Part("cpu-benchmarks.txt", 60, f"{train} -n {n} {chosen}"),
            Part("cpu-benchmarks.txt", 20, f"{collectives} --max-bytes {1 << 24}"),
        ]
    return parts


def requirements() -> list[str]:
    """All but torch and NumPy, which are the machine's own."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return [each for each in project["dependencies"] if not re.match("torch|numpy", each)] + TOOLS


def is_installed(requirement: str) -> bool:
    def numbers(version: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", version)]

    name, _, oldest = requirement.partition(">=")
    try:
        return numbers(metadata.version(name)) >= numbers(oldest)
    except metadata.PackageNotFoundError:
        return False


def python(*arguments: object) -> str:
    """What Python prints. If it fails, so does this script."""
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}`python {' '.join(map(str, arguments))}` failed.")
    return done.stdout


def download_wheels(version: str, machine: str) -> None:
    shutil.rmtree(WHEELS, ignore_errors=True)
    platforms = [f"--platform=manylinux{tag}_{machine}" for tag in ("_2_28", "_2_17", "2014")]
    target = ["--only-binary=:all:", f"--python-version={version}", *platforms]
    python("-m", "pip", "download", "--dest", WHEELS, *target, *requirements())
    megabytes = sum(wheel.stat().st_size for wheel in WHEELS.iterdir()) / 1e6
    print(f"{WHEELS} has {megabytes:.0f} MB for Python {version} on {machine}. Take it along.")


def set_up() -> None:
    shutil.rmtree(SITE, ignore_errors=True)
    if missing := [each for each in requirements() if not is_installed(each)]:
        if not WHEELS.is_dir():
            sys.exit(
                f"{sys.executable} lacks {', '.join(missing)}. Install them; or run `make "
                f"gpu-wheels GPU_PYTHON={sys.version_info[0]}.{sys.version_info[1]}` where there "
                f"is a network, and bring {WHEELS.name}/ along."
            )
        offline = ["--no-index", "--find-links", WHEELS]
        python("-m", "pip", "install", *offline, "--target", SITE, *missing)
    paths = [str(ROOT / "src"), str(SITE), os.environ.get("PYTHONPATH")]
    os.environ.update(PYTHONPATH=os.pathsep.join(filter(None, paths)), PYTHONUNBUFFERED="1")
    # `egg_info` gives Shoal its version, and registers its backend with torch.
    python("setup.py", "egg_info", "build_ext", "--inplace")


def run(part: Part, folder: Path, seconds: float) -> str:
    """How the part ended: "ok", "failed" or "out of time"."""
    with (folder / part.file).open("a") as output:
        print(f"\n$ python {part.arguments}", file=output, flush=True)
        words = [sys.executable, *shlex.split(part.arguments)]
        process = subprocess.Popen(words, stdout=output, stderr=output, process_group=0)
    try:
        return "failed" if process.wait(seconds) else "ok"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        for number in signal.SIGINT, signal.SIGKILL:  # After the first, pytest still reports.
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(SECONDS_TO_STOP)


def run_everything(folder: Path, is_short: bool) -> bool:
    deadline = time.monotonic() + SECONDS
    set_up()
    gpus = int(python("-c", "import torch; print(torch.cuda.device_count())").split()[-1])
    if not gpus and not is_short:
        sys.exit("Torch sees no GPU. To try this command without one, run `make gpu SHORT=1`.")
    parts, endings = plan(gpus, is_short), []
    folder.mkdir(parents=True, exist_ok=True)
    for name in {"summary.txt", *(part.file for part in parts)}:
        (folder / name).write_text("")
    for part in parts:
        start = time.monotonic()
        seconds = min(part.seconds, deadline - start)
        endings.append(run(part, folder, seconds) if seconds > part.seconds / 2 else "left out")
        line = f"{endings[-1]:11} {time.monotonic() - start:4.0f} s  python {part.arguments}"
        print(line, flush=True)
        with (folder / "summary.txt").open("a") as summary:
            print(line, file=summary)
    print(f"The results, from {gpus} GPUs, are in {folder}.")
    return set(endings) <= {"ok", "left out"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    running = commands.add_parser("run", help="run the tests and the benchmarks")
    running.add_argument("folder", type=Path, help="where the results go")
    running.add_argument("--short", action="store_true", help="a moment of each, even with no GPU")
    wheels = commands.add_parser("wheels", help="download what the machine may lack")
    wheels.add_argument("python", help="its Python, such as 3.12")
    wheels.add_argument("machine", help="its processor, such as x86_64")
    options = parser.parse_args()
    if options.command == "wheels":
        download_wheels(options.python, options.machine)
    else:
        folder = options.folder.resolve()
        os.chdir(ROOT)
        sys.exit(not run_everything(folder, options.short))


if __name__ == "__main__":
    main()
