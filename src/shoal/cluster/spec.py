"""A cluster as tf.distribute describes it: named jobs, each a list of tasks' addresses."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, final

from shoal.base.arguments import brief, parse_whole_number
from shoal.cluster.addresses import join_address, split_address
from shoal.cluster.text import parse_json, read_text

TRAINING_JOBS = ("chief", "worker")  # In the order of their replicas.
JOBS = (*TRAINING_JOBS, "ps", "evaluator")


class Task(NamedTuple):
    type: str
    index: int  # type: ignore[assignment]

    def __str__(self) -> str:
        return f"{self.type} {self.index}"


ClusterLike = Mapping[str, Sequence[str] | Mapping[Any, str]]
TaskLike = Mapping[str, Any] | tuple[str, int]


@final
class ClusterSpec(Mapping[str, tuple[str, ...]]):
    """A read-only mapping from each job's name to its tasks' addresses, as "host:port".

    `ClusterSpec({"chief": ["a:2222"], "worker": ["b:2222", "c:2222"]})` has three tasks that
    train: the chief first, then the workers by index. They meet at the first one's address.
    Tasks of the jobs "ps" and "evaluator" hold no replica, and nobody waits for them.
    """

    def __init__(self, jobs: ClusterLike) -> None:
        if not isinstance(jobs, Mapping):
            raise ValueError(
                "`cluster` must be a dict or a ClusterSpec, such as "
                f"{{'worker': ['a:2222', 'b:2222']}}, not {brief(jobs)}."
            )
        for name in jobs:
            if name not in JOBS:
                raise ValueError(
                    f"`cluster` has a job named {brief(name)}. Use 'chief', 'worker', 'ps' or "
                    "'evaluator'."
                )
        listed = {name: _addresses(name, jobs[name]) for name in JOBS if name in jobs}
        self._jobs = {name: addresses for name, addresses in listed.items() if addresses}
        if (chiefs := len(self.get("chief", ()))) > 1:
            raise ValueError(f"`cluster.chief` lists {chiefs} tasks. Make all but one workers.")
        for address, count in Counter(a for job in self.values() for a in job).items():
            if count > 1:
                raise ValueError(f"`cluster` lists {address} {count} times. Give each task a port.")

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "ClusterSpec":
        """Read a JSON file that holds the jobs, or a whole `TF_CONFIG`.

        Comments and trailing commas are allowed, as in `TF_CONFIG`.
        """
        content = parse_json(read_text(path), str(path))
        try:
            return cls(content.get("cluster", content))
        except ValueError as error:
            raise ValueError(f"In {path}: {error}") from None

    @property
    def workers(self) -> list[Task]:
        """The tasks that hold replicas, in the replicas' order."""
        return [Task(job, i) for job in TRAINING_JOBS for i in range(len(self.get(job, ())))]

    def as_dict(self) -> dict[str, list[str]]:
        """The jobs as a plain dict, for JSON."""
        return {name: list(addresses) for name, addresses in self.items()}

    def __getitem__(self, job: str) -> tuple[str, ...]:
        return self._jobs[job]

    def __iter__(self) -> Iterator[str]:
        return iter(self._jobs)

    def __len__(self) -> int:
        return len(self._jobs)

    def __repr__(self) -> str:
        return f"ClusterSpec({self.as_dict()})"


def hosts_of(cluster: ClusterSpec) -> list[str]:
    return sorted({split_address(address)[0] for tasks in cluster.values() for address in tasks})


def find_task(cluster: ClusterSpec, task: object) -> Task:
    """The task of `cluster` that a dict or a pair names."""
    example = "such as {'type': 'worker', 'index': 0}"
    if task is None:
        raise ValueError(f"There is a `cluster` but no `task`. Say which this is, {example}.")
    if isinstance(task, Mapping):
        task = task.get("type"), task.get("index")
    if not isinstance(task, (tuple, list)) or len(task) != 2:
        raise ValueError(f"`task` must be a type and an index, {example}, not {brief(task)}.")
    for field, value in zip(Task._fields, task, strict=True):
        if value is None:
            raise ValueError(f"`task.{field}` is missing. Give both type and index, {example}.")
    kind, index = task[0], parse_whole_number("`task.index`", str(task[1]))
    if kind == "evaluator" and kind not in cluster:  # By custom it is left out of the cluster.
        return Task(kind, index)
    if not isinstance(kind, str) or kind not in cluster:
        raise ValueError(
            f"`task.type` is {brief(kind)}, but the cluster's jobs are {list(cluster)}. Use one "
            "of those."
        )
    if index >= (count := len(cluster[kind])):
        raise ValueError(
            f"`task.index` is {index}, but `cluster.{kind}` lists {count}. Use an index from 0 "
            f"to {count - 1}."
        )
    return Task(kind, index)


def _addresses(job: str, tasks: object) -> tuple[str, ...]:
    if isinstance(tasks, Mapping):
        by_index = {str(index): address for index, address in tasks.items()}
        if set(by_index) != set(map(str, range(len(tasks)))):
            raise ValueError(
                f"`cluster.{job}` has the indices {brief(list(tasks))}. Number its tasks from 0, "
                "with no gaps."
            )
        tasks = [by_index[str(index)] for index in range(len(tasks))]
    if not isinstance(tasks, (list, tuple)):
        raise ValueError(f"`cluster.{job}` must be a list, such as ['a:2222'], not {brief(tasks)}.")
    try:
        return tuple(join_address(*split_address(address)) for address in tasks)
    except ValueError as error:
        raise ValueError(f"`cluster.{job}` has a bad address. {error}") from None
