"""A randomised run of the bare kernel against NumPy: sizes, operations, mismatches and delays.

Usage: python tests/support/kernel_stress.py FOLDER_WITH_THE_KERNEL ITERATIONS [SEED]
It does not import torch, so it can run under a sanitizer.
"""

import mmap
import os
import random
import sys
import time
import traceback
from contextlib import suppress

import numpy as np

DTYPES = {0: "f4", 1: "f8", 2: "f2", 3: "bf16", 4: "i1", 5: "i2", 6: "i4", 7: "i8", 8: "u1", 9: "?"}
REDUCE, REDUCE_SCATTER, BROADCAST = range(3)
FOLDS = [np.add, np.add, np.minimum, np.maximum]


def make(seed, dtype, length):
    rng = np.random.default_rng(seed)
    if dtype == "bf16":
        return (rng.standard_normal(length, "f4").view("u4") >> 16).astype("u2")
    if dtype[0] == "f":
        return rng.standard_normal(length, "f4").astype(dtype)
    if dtype == "?":
        return rng.random(length) < 0.3
    return np.frombuffer(rng.bytes(length * np.dtype(dtype).itemsize), dtype).copy()


def combined(parts, dtype, op):
    if dtype == "bf16":
        bits = combined([(part.astype("u4") << 16).view("f4") for part in parts], "f4", op).view(
            "u4"
        )
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("u2")
    total = parts[0].astype("f4" if dtype == "f2" else dtype)
    for part in parts[1:]:
        total = FOLDS[op](total, part.astype(total.dtype))
    return (total / total.dtype.type(len(parts)) if op == 1 else total).astype(dtype)


class Mismatch(Exception):
    pass


class Owner:
    def _on_wait(self, call, seconds):
        assert seconds < 60, "stalled"
        assert "x" not in self.channel.states(), "another member failed"

    def _mismatch(self, call):
        raise Mismatch


def segments(arrays, roots=None):
    triples = zip(arrays, roots or [0] * len(arrays), strict=True)
    return np.array([(a.ctypes.data, a.nbytes, root) for a, root in triples], "u8").tobytes()


def member(kernel, region, rank, size, iterations, seed):
    shared, private, owner = random.Random(seed), random.Random(seed + rank + 1), Owner()
    spin_ns = private.choice([0, 10**4, 10**6])
    channel = owner.channel = kernel.Channel(region, rank, size, spin_ns, owner)
    for key in range(iterations):
        call = key, "a test"
        if private.random() < 0.05:
            time.sleep(private.random() * private.choice([1e-4, 3e-3]))
        code, dtype = shared.choice(list(DTYPES.items()))
        lengths = [int(2 ** shared.uniform(-1, 17.5)) for _ in range(shared.randint(0, 4))]
        seeds = [[(seed, key, i, r) for r in range(size)] for i in range(len(lengths))]
        arrays = [make(each[rank], dtype, n) for each, n in zip(seeds, lengths, strict=True)]
        kind = shared.choice(["reduce", "reduce", "spread", "meet", "mismatch"])

        if kind == "reduce":
            op = shared.choice([0, 1, 2, 3] if code < 4 else [0, 2, 3])
            assert channel.run(call, REDUCE, segments(arrays), code, op)
            everyone = [
                [make(s, dtype, n) for s in each] for each, n in zip(seeds, lengths, strict=True)
            ]
            expected = [combined(parts, dtype, op) for parts in everyone]
        elif kind == "spread":
            roots = [shared.randrange(size) for _ in arrays]
            assert channel.run(call, BROADCAST, segments(arrays, roots))
            expected = [make(s[r], dtype, n) for s, r, n in zip(seeds, roots, lengths, strict=True)]
        else:
            expected = [array.copy() for array in arrays]
            if kind == "meet":
                notes = [shared.randbytes(int(2 ** shared.uniform(-1, 12))) for _ in range(size)]
                assert channel.all_gather(call, notes[rank]) == notes
            else:
                odd = [np.zeros(8, "u1")] * (rank == shared.randrange(size))
                with suppress(Mismatch):
                    assert not channel.run(call, REDUCE, segments(arrays + odd), code, 0)
        for array, wanted in zip(arrays, expected, strict=True):
            assert np.array_equal(array, wanted), (kind, dtype, lengths)


def main(folder, iterations, seed="0"):
    sys.path.append(folder)
    import _kernel

    for size in (2, 3, 4, 7):
        region, children = mmap.mmap(-1, _kernel.region_bytes(size)), []
        for rank in range(size):
            if (pid := os.fork()) == 0:
                try:
                    member(_kernel, region, rank, size, int(iterations), int(seed) * 100 + size)
                except BaseException:
                    traceback.print_exc()
                    _kernel.Channel(region, rank, size, 0, None).leave()
                    os._exit(1)
                os._exit(0)
            children.append(pid)
        if any([os.waitpid(pid, 0)[1] for pid in children]):  # noqa: C419
            sys.exit(f"failed with {size} members")
    print("ok")


if __name__ == "__main__":
    main(*sys.argv[1:])
