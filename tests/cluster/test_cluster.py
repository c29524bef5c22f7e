"""Finding this process's place in a job: from a cluster, a launcher or a scheduler."""

import contextlib
import io
import json
import logging
import os
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shoal
from shoal import ClusterSpec
from shoal.cli.doctor import doctor
from shoal.cluster.hosts import expand
from shoal.cluster.job import find_job
from shoal.cluster.text import parse_json
from tests.support.harness import assert_all_raised, outcomes
from tests.support.ports import free_port

TWO = {"worker": ["a:1", "b:1"]}
TORCHRUN = {"RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": "m", "MASTER_PORT": 7}
SBATCH = {"SLURM_JOB_ID": 77, "SLURM_PROCID": 0, "SLURM_NTASKS": 8, "SLURM_JOB_NODELIST": "n[1-4]"}
SRUN = SBATCH | {
    "SLURM_STEP_ID": 0,
    "SLURM_PROCID": 3,
    "SLURM_LOCALID": 1,
    "SLURM_STEP_NUM_TASKS": 4,
    "SLURM_STEP_NODELIST": "n[3-4]",
}
MPICH = {"PMI_RANK": 1, "PMI_SIZE": 2, "MPI_LOCALRANKID": 1, "MPI_LOCALNRANKS": 2}
PALS = {"PALS_RANKID": 5, "PALS_LOCAL_RANKID": 1, "PALS_LOCAL_SIZE": 4, "MASTER_ADDR": "m"}
ONE_HOST = {"RANK": 1, "SIZE": 2, "LOCAL_RANK": 1, "LOCAL_SIZE": 2}
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{name}": value
    for name, value in {"RANK": 2, "SIZE": 3, "LOCAL_RANK": 0, "LOCAL_SIZE": 1}.items()
}


def tf_config(cluster, kind="worker", index=0):
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})}


@pytest.fixture
def given_variables(monkeypatch):
    def apply(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return apply


def local_cluster(**counts):
    return {job: [f"localhost:{free_port()}" for _ in range(n)] for job, n in counts.items()}


def as_tasks(cluster, tasks, fn, **options):
    """What `fn()` gave in a process for each task, which has TF_CONFIG and no launcher."""
    unset = dict.fromkeys(["RANK", "WORLD_SIZE", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"], "")
    return outcomes(len(tasks), fn, env=lambda i: unset | tf_config(cluster, *tasks[i]), **options)


def test_a_dict_a_spec_and_tf_config_say_the_same(given_variables):
    jobs = [
        find_job(TWO, {"type": "worker", "index": 1}),
        find_job(ClusterSpec(TWO), ("worker", 1)),
    ]
    jobs.append(find_job({"worker": {1: "b:1", 0: "A:1"}}, ("worker", "1")))
    given_variables(tf_config(TWO, index=1))
    for job in (*jobs, find_job(), find_job(TWO)):
        assert (job.cluster, job.task) == (ClusterSpec(TWO), ("worker", 1))
        assert (job.rank, job.size, job.local_rank, job.host, job.port) == (1, 2, 0, "a", 1)
    assert find_job(task=("worker", 0)).rank == 0


@pytest.mark.parametrize(
    ("cluster", "task", "phrase"),
    [
        (["a:1"], ("worker", 0), "must be a dict or a ClusterSpec"),
        (TWO, None, "no `task`"),
        (None, ("worker", 0), "no `cluster`"),
        (TWO, {"index": 0}, "`task.type` is missing"),
        (TWO, {"type": "worker"}, "`task.index` is missing"),
        (TWO, ("worker", -1), "`task.index` must be"),
        (TWO, ("worker", True), "`task.index` must be"),
        (TWO, "worker", "a type and an index"),
        (TWO, ("chief", 0), "`task.type` is 'chief'"),
        (TWO | {"ps": ["c:1"]}, ("ps", 0), "only 'chief' and 'worker'"),
        (TWO, ("evaluator", 0), "only 'chief' and 'worker'"),
        ({"ps": ["c:1"]}, ("ps", 0), "no task to train on"),
        ({}, ("worker", 0), "no task to train on"),
        ({"workers": ["a:1"]}, ("workers", 0), "job named 'workers'"),
        ({"chief": ["a:1", "b:1"]}, ("chief", 0), "`cluster.chief` lists 2"),
        ({"worker": "a:1"}, ("worker", 0), "must be a list"),
        ({"worker": {1: "a:1"}}, ("worker", 1), "no gaps"),
        ({"worker": ["a"]}, ("worker", 0), "not a host and a port"),
        ({"worker": ["a:70000"]}, ("worker", 0), "from 1 to 65535"),
        ({"worker": ["a:1", "a:1"]}, ("worker", 0), "a:1 2 times"),
        ({"worker": ["localhost:1", "b:1"]}, ("worker", 0), "b cannot reach"),
    ],
)
def test_a_bad_cluster_or_task_is_named(cluster, task, phrase):
    with pytest.raises(ValueError, match=phrase):
        shoal.MultiWorkerMirroredStrategy(cluster=cluster, task=task)


def test_replicas_are_grouped_by_task_with_the_chief_first():
    def work():
        chief = '"chief", "index"' in os.environ["TF_CONFIG"]
        strategy = shoal.MultiWorkerMirroredStrategy(None if chief else ["cpu:0", "cpu:1"])
        pipelines = []
        strategy.distribute_datasets_from_function(lambda c: pipelines.append(c) or [])
        ids = strategy.run(lambda: torch.tensor(shoal.replica_context().replica_id))
        total = int(strategy.reduce("sum", ids))
        return [int(i) for i in strategy.local_results(ids)], total, len(pipelines)

    tasks = [("worker", 1), ("worker", 0), ("chief", 0)]
    results = as_tasks(local_cluster(worker=2, chief=1), tasks, work)
    assert results == [([3, 4], 10, 1), ([1, 2], 10, 1), ([0], 10, 1)]


@pytest.mark.parametrize("others", [{"chief": 1, "ps": 2}, {}])
def test_only_the_first_task_is_chief(others):
    def work():
        strategy = shoal.MultiWorkerMirroredStrategy()
        return strategy.task, strategy.num_replicas, strategy.is_chief

    tasks = [("chief", 0)] * len(others.keys() & {"chief"}) + [("worker", 0), ("worker", 1)]
    results = as_tasks(local_cluster(worker=2, **others), tasks, work)
    assert results == [(task, len(tasks), task == tasks[0]) for task in tasks]


def test_the_log_gives_devices_cluster_and_task(caplog):
    with caplog.at_level(logging.INFO, "shoal"):
        shoal.MultiWorkerMirroredStrategy(["cpu:1"], cluster={"chief": ["a:1"]}, task=("chief", 0))
    assert all(words in caplog.text for words in ("cpu:1", "{'chief': ['a:1']}", "chief 0"))


def test_nobody_waits_for_an_evaluator():
    def work():
        strategy = shoal.auto_strategy()
        return type(strategy), strategy.reduce("sum", 1)

    cluster = local_cluster(chief=1, worker=1, evaluator=1)
    both = as_tasks(cluster, [("chief", 0), ("worker", 0)], work)
    assert both == [(shoal.MultiWorkerMirroredStrategy, 2)] * 2
    assert as_tasks(cluster, [("evaluator", 0)], work) == [(shoal.OneDeviceStrategy, 1)]


@pytest.mark.slow
def test_a_worker_that_never_starts_is_named_by_all():
    def work():
        time.sleep(0.5 * find_job().rank)  # So that the first takes the store away with it.
        shoal.auto_strategy()

    results = as_tasks(local_cluster(worker=3), [("worker", 0), ("worker", 1)], work, timeout=2)
    assert_all_raised(results, shoal.ShoalError, "eplica 2 ", "missing")


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({"TF_CONFIG": "{}"}, (0, 1, 0, None)),
        (tf_config({"worker": ["a:1", "a:2"]}, index=1), (1, 2, 1, "127.0.0.1")),
        (tf_config({"worker": ["[fd00::1]:1", "b:1", "b:2"]}, index=2), (2, 3, 1, "fd00::1")),
        (tf_config(TWO, index=1) | TORCHRUN, (1, 2, 0, "m")),
        (SRUN, (3, 4, 1, "n3")),
        (SRUN | {"SLURM_STEP_NODELIST": "n3"}, (3, 4, 1, "127.0.0.1")),
        (SRUN | {"MASTER_ADDR": "n3-fast"}, (3, 4, 1, "n3-fast")),
        (SRUN | {"PMI_RANK": 3, "PMI_SIZE": 4}, (3, 4, 1, "n3")),
        (SRUN | TORCHRUN | {"WORLD_SIZE": 16, "GROUP_WORLD_SIZE": 4}, (1, 16, None, "m")),
        (SRUN | MPICH, (1, 2, 1, "127.0.0.1")),
        (SBATCH | TORCHRUN, (1, 2, None, "m")),
        (SBATCH | {"RANK": 0, "WORLD_SIZE": 1}, (0, 1, 0, None)),
        (SBATCH | {"SLURM_NTASKS": 1}, (0, 1, 0, None)),
        (OPEN_MPI | {"MASTER_ADDR": "m"}, (2, 3, 0, "m")),
        (SRUN | TORCHRUN | {"RANK": 3, "WORLD_SIZE": 4}, (3, 4, 1, "m")),
        (PALS | {"PMI_RANK": 5, "PMI_SIZE": 8}, (5, 8, 1, "m")),
        (PALS | {"WORLD_SIZE": 8, "MASTER_PORT": 7}, (5, 8, None, "m")),
        ({"PMI_RANK": 1, "PMI_SIZE": 2, "MASTER_ADDR": "m"}, (1, 2, None, "m")),
        ({f"MV2_COMM_WORLD_{k}": v for k, v in ONE_HOST.items()}, (1, 2, 1, "127.0.0.1")),
        ({f"JSM_NAMESPACE_{k}": v for k, v in ONE_HOST.items()}, (1, 2, 1, "127.0.0.1")),
        ({"FLUX_TASK_RANK": 1, "FLUX_JOB_SIZE": 2, "MASTER_ADDR": "m"}, (1, 2, None, "m")),
    ],
)
def test_each_source_gives_a_place(given_variables, variables, place):
    given_variables(variables)
    job = find_job()
    assert (job.rank, job.size, job.local_rank, job.host) == place


def test_a_slurm_step_has_a_port_of_its_own(given_variables):
    ports = []
    for change in ({}, {"SLURM_PROCID": 0}, {"SLURM_STEP_ID": 1}, {"MASTER_PORT": 9}):
        given_variables(SRUN | change)
        ports.append(find_job().port)
    assert ports[0] == ports[1] != ports[2] != ports[3] == 9


@pytest.mark.parametrize(
    ("variables", "phrase"),
    [
        (tf_config(TWO, index=5), "TF_CONFIG: `task.index` is 5, but `cluster.worker` lists 2"),
        ({"TF_CONFIG": '{"cluster": '}, "TF_CONFIG is not valid JSON.*column 12"),
        ({"TF_CONFIG": "{}" + " " * 1_000_000 + "#"}, "TF_CONFIG is over 1 MB"),
        ({"TF_CONFIG": "{a: t" + "/" * 900_000 + "\n}"}, "TF_CONFIG is not valid JSON"),
        ({"TF_CONFIG": "[" * 50_000}, "TF_CONFIG is not valid JSON"),
        ({"TF_CONFIG": '{"cluster": {}, "cluster": {}}'}, "'cluster' appears twice"),
        ({"TF_CONFIG": json.dumps(TWO)}, "'worker' but no `cluster`"),
        ({"TF_CONFIG": json.dumps({"cluster": TWO})}, "no `task`"),
        (tf_config(TWO) | TORCHRUN, "1 of 2 by RANK.*0 of 2 by TF_CONFIG"),
        (tf_config(TWO) | {"RANK": 0, "WORLD_SIZE": 1}, "conflict"),
        (tf_config(TWO) | SRUN, "TF_CONFIG.*SLURM_PROCID"),
        (MPICH | {"RANK": 0, "WORLD_SIZE": 1, "GROUP_WORLD_SIZE": 1}, "RANK.*PMI_RANK"),
        (SBATCH, "8 tasks.*`srun python train.py`"),
        (SBATCH | {"SLURM_STEP_ID": 4294967290}, "`srun` did not start"),
        (SBATCH | {"SLURM_NTASKS": 1, "SLURM_NTASKS_PER_NODE": 2}, "1 task.*2 a node"),
        (SRUN | {"SLURM_PROCID": 4}, "less than SLURM_STEP_NUM_TASKS"),
        (SRUN | {"SLURM_STEP_NODELIST": "n[1-1000000000]"}, "SLURM_STEP_NODELIST.*over 100,000"),
        ({"PMI_RANK": 0}, "lacks PMI_SIZE"),
        (OPEN_MPI, "Set MASTER_ADDR"),
    ],
)
def test_settings_that_conflict_or_are_incomplete_are_named(given_variables, variables, phrase):
    given_variables(variables)
    with pytest.raises(ValueError, match=phrase):
        shoal.auto_strategy(timeout=1)


def test_node_lists():
    assert expand("gpu-a[08-09,12],b3") == ["gpu-a08", "gpu-a09", "gpu-a12", "b3"]
    assert expand("r[1-2]n[9-10].x") == ["r1n9.x", "r1n10.x", "r2n9.x", "r2n10.x"]


@pytest.mark.parametrize(
    "text", ["n[1-1000000000]", "n" + "[0-9]" * 9, "n[2-1]", "n[1", "n]", "n[]", "n[[1]]", "n[a-b]"]
)
def test_absurd_node_lists_are_refused(text):
    with pytest.raises(ValueError, match=r"host|range"):
        expand(text)


@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 5)), min_size=1), st.integers(1, 4))
def test_any_ranges_expand_in_order(ranges, width):
    text = ",".join(f"{first:0{width}}-{first + more:0{width}}" for first, more in ranges)
    numbers = [first + i for first, more in ranges for i in range(more + 1)]
    assert expand(f"n[{text}],z") == [*(f"n{number:0{width}}" for number in numbers), "z"]


json_values = st.recursive(
    st.none() | st.integers(-1, 2) | st.sampled_from(["a:1", "worker", '#,]"// /*\\', ""]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["worker", "chief", "type", "index", "0"]), inner)
    ),
)


@given(json_values, json_values)
def test_any_json_is_a_place_or_a_value_error(cluster, task):
    config = {"cluster": cluster, "task": task}
    assert parse_json(json.dumps(config, indent=1), "it") == config
    for jobs in (cluster, TWO):
        try:
            job = find_job(jobs, task)
        except ValueError:
            continue
        assert 0 <= job.rank < job.size


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_cluster_files_as_people_save_them(tmp_path, encoding):
    text = '// café\r\n{"cluster": {\r\n\t"worker": ["a:1", /* "c:1", */ "b:1",], # two\r\n}}\r\n'
    (path := tmp_path / "cluster.json").write_bytes(text.encode(encoding))
    assert ClusterSpec.from_file(path) == ClusterSpec(TWO)


@pytest.mark.parametrize(
    "text", ["", "// nothing", "[]", '{"worker": ["a:1"] /* b', '{"a": 1e999}']
)
def test_a_cluster_file_without_a_whole_object_is_refused(tmp_path, text):
    (path := tmp_path / "cluster.json").write_text(text)
    with pytest.raises(ValueError, match=r"cluster\.json .*JSON"):
        ClusterSpec.from_file(path)


@pytest.mark.slow
def test_the_doctor_reports_the_job_or_who_is_missing():
    def work():
        with contextlib.redirect_stdout(io.StringIO()) as output:
            doctor(timeout=2, contracts=False)
        return dict(line.split(None, 1) for line in output.getvalue().splitlines())

    tasks = [("worker", 0), ("worker", 1)]
    for rank, said in enumerate(as_tasks(local_cluster(worker=2), tasks, work)):
        assert (said["source"], said["task"]) == ("TF_CONFIG", f"worker {rank}")
        assert said["transport"] == "shm"
        assert said["reason"]
        assert said["replicas"].startswith("all 2 answer")
    lonely = as_tasks(local_cluster(worker=2), tasks[:1], work)
    assert_all_raised(lonely, shoal.StallError, "Replica 1 has been missing")
