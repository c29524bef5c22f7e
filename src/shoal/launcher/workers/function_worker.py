"""The script by which `shoal.launch` runs a function.

Its arguments are the file with the call, and one for the result. A `ps` task has only the first.
"""

import os
import pickle
import sys
from pathlib import Path

if __name__ == "__main__":
    call_file, *result_files = sys.argv[1:]
    del sys.argv[1:]
    with open(call_file, "rb") as file:
        sys.path[:] = pickle.load(file)
        fn, args = pickle.load(file)
    size, result = int(os.environ.get("WORLD_SIZE", 0)), fn(*args)

    for result_file in result_files:
        import cloudpickle

        Path(result_file).write_bytes(cloudpickle.dumps((size, result)))
