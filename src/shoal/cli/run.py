"""`shoal run`."""

import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, NoReturn

from typer import Argument, Exit, Option

from shoal.cli.profile import profiling
from shoal.cluster.addresses import own_addresses
from shoal.cluster.allocation import refuse_one_host_of_several
from shoal.cluster.hosts import Host, fill, find_host_rank, parse_hosts, read_hostfile
from shoal.launcher.failures import STOPPED
from shoal.launcher.options import LaunchOptions
from shoal.launcher.supervisor import Interrupted, require_launcher, run_job
from shoal.launcher.terminal.output import flush, say

ScriptArgument = Annotated[
    list[str] | None, Argument(metavar="SCRIPT [ARGS]...", help="The script and its own arguments.")
]
ModuleOption = Annotated[
    bool, Option("-m", "--module", help="SCRIPT names a module, as in `python -m`.")
]
HostsOption = Annotated[
    str | None, Option(metavar="A:4,B:4", help="Every host, with its number of replicas.")
]
HostfileOption = Annotated[
    Path | None, Option(metavar="FILE", help="The same, as lines of `a slots=4` or `a:4`.")
]
HostRankOption = Annotated[
    int | None,
    Option(help="This host's position in the list, from 0. [default: by address or name]"),
]
InterfaceOption = Annotated[
    str | None, Option(metavar="NAME", help="The network interface that reaches the others.")
]


def run(
    command: ScriptArgument = None,
    replicas: Annotated[
        int | None,
        Option("-n", "--replicas", help="Processes in the whole job. [default: 1, or one a slot]"),
    ] = None,
    module: ModuleOption = False,
    ps: Annotated[
        int, Option(metavar="N", help="Parameter servers to start too, from the same script.")
    ] = 0,
    max_lost: Annotated[
        int,
        Option(
            metavar="K", help="Replicas other than the chief that may die while the rest go on."
        ),
    ] = 0,
    max_restarts: Annotated[
        int, Option(metavar="K", help="Times that all processes start again after a failure.")
    ] = 0,
    grace: Annotated[
        float | None,
        Option(help="Seconds to save in, after SIGTERM or a death. [default: SHOAL_GRACE or 30]"),
    ] = None,
    timeout: Annotated[
        float | None,
        Option(help="Seconds that a replica waits for another. [default: SHOAL_TIMEOUT or 1800]"),
    ] = None,
    port: Annotated[
        int,
        Option(
            min=0, max=65535, help="Where the job meets; 0 is any, or 29500 with several hosts."
        ),
    ] = 0,
    profile: Annotated[
        Path | None,
        Option(metavar="DIR", help="Show where the time went since the last start, with a trace."),
    ] = None,
    all_output: Annotated[
        bool, Option("--all-output", help="Show every replica's output after `distribute` too.")
    ] = False,
    hosts: HostsOption = None,
    hostfile: HostfileOption = None,
    min_hosts: Annotated[
        int | None, Option(help="Go on while this many hosts are there. [default: --max-hosts]")
    ] = None,
    max_hosts: Annotated[
        int | None, Option(help="Use at most this many of the hosts. [default: all]")
    ] = None,
    allow_split: Annotated[
        bool,
        Option(
            "--allow-split",
            help="Let half of the hosts or fewer go on, so a split network may run the job twice.",
        ),
    ] = False,
    host_rank: HostRankOption = None,
    interface: InterfaceOption = None,
) -> None:
    """Run a training script on several processes. For several hosts, run the same on each."""
    warnings.showwarning = _show_warning
    words = command_words(command, module, "run")
    if interface is not None:
        own_addresses(interface)  # Raises if there is no such interface.
    listed = listed_hosts(hosts, hostfile, host_rank)
    if listed and replicas is not None and (min_hosts, max_hosts) != (None, None):
        raise ValueError("Where hosts come and go, each fills its slots. Leave out -n.")
    if replicas is None:
        replicas = sum(host.slots for host in listed) or 1
    used = sum(host.slots > 0 for host in listed and fill(listed, replicas))
    options = LaunchOptions(
        words,
        replicas,
        timeout,
        port,
        hosts=listed[:used],
        interface=interface,
        ps=ps,
        max_lost=max_lost,
        max_restarts=max_restarts,
        min_hosts=min_hosts,
        max_hosts=max_hosts,
        allows_split=allow_split,
        grace=grace,
        profile=profile and profile.absolute(),
        all_output=all_output,
        is_shoal_run=True,
    )
    if listed:
        rank = find_host_rank(listed, host_rank, interface)
        if rank >= used:
            print(f"shoal: -n {replicas} leaves none for {listed[rank].name}.", file=sys.stderr)
            return
        options = replace(options, host_rank=rank)
    else:
        refuse_one_host_of_several(options.replicas)
    with stopped_by_signals():
        with profiling(profile):
            report = run_job(options)
        if report is not None:
            say(str(report))
            if report.exit_code != STOPPED:  # The cause must reach even a slow reader.
                flush(options.timeout_seconds, ["stderr"])
            raise Exit(report.exit_code)


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    """Without a file and line, which in a launcher are none of the user's."""
    say(f"{category.__name__}: {message}")


def listed_hosts(hosts: str | None, hostfile: Path | None, host_rank: int | None) -> list[Host]:
    """The hosts that the options name, if they name any."""
    if hosts is not None and hostfile is not None:
        raise ValueError("Both --hosts and --hostfile are given. Keep one.")
    if hosts is not None:
        return parse_hosts(hosts)
    if hostfile is not None:
        return read_hostfile(hostfile)
    if host_rank is not None:
        raise ValueError("--host-rank needs a list of hosts. Add --hosts or --hostfile.")
    return []


@contextmanager
def stopped_by_signals() -> Iterator[None]:
    """The signals that end a command raise `Interrupted` in it, so that it can clean up."""

    def interrupt(number: int, frame: object) -> NoReturn:
        raise Interrupted(signal.Signals(number))

    require_launcher()
    for how in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):  # `run_job` sees to SIGTERM.
        if how != signal.SIGHUP or signal.getsignal(how) != signal.SIG_IGN:  # Respect `nohup`.
            signal.signal(how, interrupt)
    try:
        yield
    except Interrupted as interruption:
        say(f"stopped by {interruption.how.name}.")
        raise Exit(128 + interruption.how) from None


def command_words(command: list[str] | None, is_module: bool, verb: str) -> list[str]:
    """What `python` would be given. Raises `ValueError` if there is no such script or module."""
    if not command:
        raise ValueError(f"Say which script to {verb}: `shoal {verb} -n 2 train.py`.")
    target = command[0]
    if is_module:
        sys.path.insert(0, os.getcwd())
        package = target.partition(".")[0]  # Looking deeper would run the user's code here.
        found = package.isidentifier() and find_spec(package) is not None
        del sys.path[0]
        if not found or target.endswith(".py"):
            raise ValueError(f"There is no module `{target}`. To run a file, leave out -m.")
    elif Path(target).name.startswith("python") and not target.endswith(".py"):
        raise ValueError(f"Leave out `{target}`: `shoal {verb} -n 2 train.py`.")
    elif not Path(target).is_file():
        raise ValueError(
            f"There is no script `{target}` (looking from {os.getcwd()}). Check the path, "
            "or add -m to run a module."
        )
    return ["-m", *command] if is_module else command
