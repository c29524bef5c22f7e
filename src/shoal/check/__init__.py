"""`shoal check`: whether a script trains on several replicas as it does on one process.

The script runs several times, each with a `Probe` in its processes. The *reference* is one
process, which records its tensors at each optimizer step. The *replicas* compare theirs with that
record, and then take the recorded ones, so that rounding never builds up. If they differ, the
*control* runs: one process again, which shows how far the script differs from itself.
A difference under autocast starts the check afresh without it. If they agree, the script runs
*unchanged* on the replicas, to see that a real job would not stop. Each run has its own sandbox.

Start with `verdict.py`. The rest of Shoal knows nothing of this package, which reaches into it.
"""
