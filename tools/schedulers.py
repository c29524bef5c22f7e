"""Install Slurm or Ray under build/, and run its tests cut off from the rest of the machine.

    python tools/schedulers.py slurm|ray [pytest's options]

The tests get namespaces of their own, which takes root. Their network has only loopback, so no
daemon can be reached or reach out, and the kernel ends all their processes when they end.
"""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RAY = "ray[train]==2.61.0"
NAMESPACES = "unshare --net --uts --ipc --pid --mount-proc --fork --kill-child"


def install_slurm(folder: Path) -> None:
    """Unpack Debian's packages. Installing them would start their daemons on the real network."""
    subprocess.run(["apt-get", "update", "-qq"], check=True)
    # Slurm's own are unpacked even if the machine has them; of the rest, only what it lacks.
    own = ["slurm-wlm", "slurm-wlm-basic-plugins", "slurm-client", "slurmctld", "slurmd"]
    plan = subprocess.check_output(
        ["apt-get", "install", "--simulate", "--no-install-recommends", *own], text=True
    )
    packages = {*own, *re.findall(r"^Inst (\S+)", plan, re.M)}
    subprocess.run(["apt-get", "download", "-qq", *packages], cwd=folder, check=True)
    for archive in list(folder.glob("*.deb")):
        subprocess.run(["dpkg-deb", "--extract", archive, folder], check=True)
        archive.unlink()
    for daemon in list(folder.glob("usr/sbin/*-wlm")):  # As the packages' scripts would.
        daemon.with_name(daemon.name.removesuffix("-wlm")).symlink_to(daemon.name)


def install_ray(folder: Path) -> None:
    """Ray does not depend on torch, so it uses the one that this Python has."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet"]
    subprocess.run([*pip, "--target", folder, RAY], check=True)


INSTALLERS = {"slurm": (install_slurm, "slurm-wlm"), "ray": (install_ray, RAY)}


def main(name: str = "", *options: str) -> None:
    if name not in INSTALLERS:
        sys.exit(__doc__)
    run_apart(name, *INSTALLERS[name], f"tests/schedulers/under_{name}.py", *options)


def run_apart(name: str, install: Callable[[Path], None], wanted: str, *arguments: str) -> None:
    """Install into build/NAME, unless what is `wanted` is there, and then become pytest."""
    if os.geteuid() != 0 or not all(map(shutil.which, ["ip", "unshare"])):
        sys.exit("This needs root, `ip` (iproute2) and `unshare` (util-linux), to make namespaces.")
    folder = ROOT / "build" / name
    if not (stamp := folder / "installed").exists() or stamp.read_text() != wanted:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        install(folder)
        stamp.write_text(wanted)
    os.chdir(ROOT)
    pytest = [sys.executable, "-m", "pytest", *arguments]
    # The shell stays, as the namespace's first process, to reap the daemons' orphans.
    os.execvp("unshare", [*NAMESPACES.split(), "sh", "-c", '"$@"; exit', "sh", *pytest])


if __name__ == "__main__":
    main(*sys.argv[1:])
