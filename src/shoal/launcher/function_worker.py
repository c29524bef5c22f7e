"""The script by which `shoal.launch` runs a function. Its argument is the folder with the call."""

import os
import pickle
import sys
from pathlib import Path

if __name__ == "__main__":
    folder, rank = Path(sys.argv.pop()), os.environ.get("RANK")
    with (folder / "call").open("rb") as file:
        sys.path[:] = pickle.load(file)
        fn, args = pickle.load(file)
    # That of an earlier generation. This comes after the imports, since it would end a rehearsal.
    (folder / f"result-{rank}").unlink(missing_ok=True)
    size, result = int(os.environ.get("WORLD_SIZE", 0)), fn(*args)

    if rank is not None:  # A `ps` task has no rank, and no result.
        import cloudpickle

        (folder / f"result-{rank}").write_bytes(cloudpickle.dumps((size, result)))
