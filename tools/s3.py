"""Install an S3 server and its fsspec driver under build/s3, and test checkpoints on it.

    python tools/s3.py [pytest's options]

The tests are cut off from the rest of the machine, as those of schedulers.py are.
"""

import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from schedulers import ROOT, run_apart

SERVER = "seaweedfs=4.18"
DRIVER = f"s3fs=={version('fsspec')}"  # The two are released together.


def install(folder: Path) -> None:
    if not shutil.which("micromamba"):
        sys.exit("This needs `micromamba`, to install SeaweedFS from conda-forge.")
    conda = ["micromamba", "create", "--quiet", "--yes", "--override-channels", "-c", "conda-forge"]
    subprocess.run([*conda, "--prefix", folder / "server", SERVER], check=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet"]
    subprocess.run([*pip, "--target", folder / "driver", DRIVER], check=True)


if __name__ == "__main__":
    paths = [os.environ.get("PYTHONPATH"), str(ROOT / "build/s3/driver")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    run_apart("s3", install, f"{SERVER} {DRIVER}", "tests/s3/on_seaweedfs.py", *sys.argv[1:])
