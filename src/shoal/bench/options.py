"""The options that several commands share."""

from typing import Annotated

import typer

from shoal.bench.workloads import STANDARD, WORKLOADS, find

Replicas = Annotated[int, typer.Option("-n", "--replicas", min=2, help="Processes to start.")]
Rounds = Annotated[int, typer.Option(min=1, help="Turns that each contender gets.")]
Models = Annotated[
    list[str] | None,
    typer.Option(
        help=f"One of {', '.join(WORKLOADS)}; or module:function, which returns a model, "
        f"inputs and targets. [default: {', '.join(STANDARD)}]"
    ),
]
Seconds = Annotated[float, typer.Option(min=0.001, help="The length of a turn.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]


def choose_models(names: list[str] | None) -> list[str]:
    for name in names or ():
        find(name)  # Fail before any process starts.
    return names or list(STANDARD)
