"""Imported ahead of the manual's `train.py`, to log its steps and interrupt it at chosen ones."""

import os
import select
import signal
import socket
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import shoal

FOLDER = Path(os.environ["PROBE_FOLDER"])


def after_step(optimizer, *_):
    step = int(next(iter(optimizer.state.values()))["step"])
    rank = shoal.get_strategy().replica_id
    if (FOLDER / f"wait-at-{step}").exists():
        signalled, waker = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(waker)  # This leaves Shoal's own handlers in place.
        log(rank, step)
        select.select([signalled], [], [], 180)
        return
    log(rank, step)
    if (order := FOLDER / f"kill-{rank}-at-{step}").exists():
        order.unlink()
        signal.raise_signal(signal.SIGKILL)


def log(rank, step):
    with open(FOLDER / f"steps-{rank}-on-{socket.gethostname()}", "a") as file:
        print(step, file=file)


torch.set_default_dtype(torch.float64)
register_optimizer_step_post_hook(after_step)
