"""Jobs that would train apart from hosts that were meant for them. Nothing here connects."""

import sys

import pytest

import shoal
from shoal.cli import main
from shoal.cluster.job import find_job
from tests.support.harness import outcomes, script

SALLOC = {"SLURM_JOB_ID": 7, "SLURM_JOB_NUM_NODES": 2, "SLURM_JOB_NODELIST": "n[1-2]"}
SBATCH = SALLOC | {"SLURM_PROCID": 0}
MEETING = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 7}
POD = MEETING | {"RANK": 1, "WORLD_SIZE": 2}
# What Kubeflow gives the first of two pods, with `nprocPerNode: "4"`.
LARGE_POD = MEETING | {"RANK": 0, "WORLD_SIZE": 8, "PET_NNODES": 2, "PET_NPROC_PER_NODE": 4}
TORCHRUN = MEETING | {"RANK": 0, "WORLD_SIZE": 2, "TORCHELASTIC_USE_AGENT_STORE": True}


@pytest.fixture
def given_variables(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "one").write_text("a\na\n")
    (tmp_path / "two").write_text("a\nb\n")

    def apply(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return apply


@pytest.mark.parametrize(
    ("variables", "phrase"),
    [
        (SBATCH, "2 nodes.*`srun python train.py`"),
        ({"PMIX_RANK": 1}, "PMIX_RANK is 1.*WORLD_SIZE=8"),
        ({"PALS_RANKID": 0, "PALS_LOCAL_SIZE": 4}, "PALS_RANKID is 0"),
        ({"JSM_NAMESPACE_RANK": 0, "JSM_NAMESPACE_SIZE": 2}, "jsrun.*Set MASTER_ADDR"),
        ({"PET_NNODES": "2:4"}, "Kubeflow gave this job 2 hosts"),
        ({"SM_HOSTS": '["algo-1", "algo-2"]'}, "SageMaker"),
        ({"AWS_BATCH_JOB_NUM_NODES": 3}, "AWS Batch"),
        ({"PBS_NODEFILE": "two"}, "PBS.*`mpiexec"),
        ({"LSB_MCPU_HOSTS": "a 4 b 4"}, "LSF"),
        ({"PE_HOSTFILE": "two"}, "Grid Engine"),
        ({"PBS_NODEFILE": "/dev/zero"}, "PBS.*over 1 MB"),
    ],
)
def test_a_process_that_trains_alone_by_accident_is_refused(given_variables, variables, phrase):
    given_variables(variables)
    with pytest.raises(ValueError, match=f"{phrase}.*SHOAL_TRAIN_ALONE=1"):
        shoal.auto_strategy()
    given_variables({"SHOAL_TRAIN_ALONE": 1})
    assert shoal.auto_strategy().num_replicas == 1


def test_torchrun_on_one_node_of_several_is_refused(given_variables):
    given_variables(SBATCH | TORCHRUN | {"GROUP_WORLD_SIZE": 1})
    with pytest.raises(ValueError, match="2 nodes"):
        find_job()


@pytest.mark.parametrize("pods", [2, 1])
def test_one_process_in_a_pod_that_should_have_several_is_refused(given_variables, pods):
    given_variables(LARGE_POD | {"PET_NNODES": pods, "WORLD_SIZE": 4 * pods})
    with pytest.raises(ValueError, match=r"4 processes in each pod.*`torchrun train.py`"):
        find_job()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "variables",
    [
        SALLOC,
        SBATCH | {"SLURM_STEP_ID": 0xFFFFFFFA},  # The shell that `salloc` opens on a node.
        SBATCH | {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 1, "PMIX_RANK": 0},
        SBATCH | {"SLURM_JOB_NUM_NODES": 1},
        SBATCH | {"RANK": 0, "WORLD_SIZE": 1},
        SBATCH | TORCHRUN | {"GROUP_WORLD_SIZE": 2},
        {"PMIX_RANK": 0},
        {"PALS_RANKID": 0, "PALS_LOCAL_SIZE": 1},
        {"PET_NNODES": "1:4"},
        LARGE_POD | {"LOCAL_RANK": 0},
        LARGE_POD | {"WORLD_SIZE": 2},
        LARGE_POD | {"WORLD_SIZE": 2, "PET_NPROC_PER_NODE": "auto"},
        {"SM_HOSTS": '["algo-1"]'},
        {"SM_HOSTS": "something else"},
        {"SM_HOSTS": "[" * 50_000},
        {"PBS_NODEFILE": "one"},
        {"PBS_NODEFILE": "missing"},
        {"PBS_NODEFILE": "two", "PBS_ENVIRONMENT": "PBS_INTERACTIVE"},
        {"LSB_MCPU_HOSTS": "a 4"},
    ],
)
def test_a_job_that_is_as_large_as_was_meant_goes_on(given_variables, variables):
    given_variables(variables)
    find_job()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "options", "phrase"),
    [
        (POD, "-n 1", "itself process 1 of 2"),
        (SBATCH, "-n 2", "2 nodes"),
        (SBATCH, "-n 1", None),
        (POD, "--hosts localhost:2", None),
        (LARGE_POD | {"PET_NNODES": 1, "WORLD_SIZE": 4}, "-n 1", None),
    ],
)
def test_a_launcher_that_knows_of_no_other_host_is_refused(tmp_path, variables, options, phrase):
    path, log = script(tmp_path, ""), tmp_path / "log"

    def work():
        sys.argv = ["shoal", "run", *options.split(), str(path)]
        with (
            log.open("w") as sys.stderr,
            pytest.raises(SystemExit, match="[12]" if phrase else "0"),
        ):
            main()

    unset = dict.fromkeys(["RANK", "WORLD_SIZE", "TORCHELASTIC_USE_AGENT_STORE"], "")
    given = unset | {name: str(value) for name, value in variables.items()}
    assert outcomes(1, work, env=lambda _: given) == [None]
    said = log.read_text()
    assert phrase in said if phrase else not said
