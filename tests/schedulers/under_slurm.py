"""The manual's Slurm recipes, on a controller and two nodes of a real Slurm: `make test-slurm`."""

import os
import subprocess
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch

from shoal.cluster.job import find_job
from tests.schedulers import recipes
from tests.schedulers.recipes import STEPS, steps_taken, wait_until
from tests.support.harness import ROOT

pytestmark = pytest.mark.timeout(600)

SLURM = ROOT / "build/slurm/usr"
CONFIGURATION = """
ClusterName=shoal
SlurmctldHost=head
SlurmUser=root
# Nobody else can reach this network.
AuthType=auth/none
CredType=cred/none
# A requeued job waits this long, by default two minutes.
AuthInfo=cred_expire=15
PluginDir={plugins}
StateSaveLocation={folder}
SlurmctldPidFile={folder}/head.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
MailProg=/bin/true
# The machine's cgroups stay as they are.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0,bf_interval=2
SlurmdParameters=config_overrides
NodeName=node[1-2] Port=[6821-6822] CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""
SAVE_VARIABLES = "sh -c 'env -0 > $(mktemp variables-XXXXXX)'"


@pytest.fixture(scope="module")
def cluster(network, tmp_path_factory):
    """The variables by which Slurm's commands find it."""
    folder = tmp_path_factory.mktemp("slurm")
    [plugins] = SLURM.glob("lib/*/slurm-wlm")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, plugins=plugins))
    variables = recipes.environment()
    variables |= {
        "PATH": f"{SLURM}/bin:{SLURM}/sbin:{variables['PATH']}",
        "LD_LIBRARY_PATH": f"{plugins}:{plugins.parent}",
        "SLURM_CONF": f"{folder}/slurm.conf",
    }
    commands = {"head": ["slurmctld", "-D"]}
    for node in "node1", "node2":
        # With a name and processes of its own, a node is another host to Shoal too.
        namespaces = ["unshare", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
        script = f"hostname {node}; slurmd -D -d {SLURM}/sbin/slurmstepd; exit"
        commands[node] = [*namespaces, "sh", "-c", script]
    with ExitStack() as stack:
        for host, command in commands.items():
            with open(folder / f"{host}.log", "w") as log:
                daemon = subprocess.Popen(command, env=variables, stdout=log, stderr=log)
            stack.enter_context(daemon)
            stack.callback(daemon.kill)
        wait_until(
            lambda: recipes.shell("sinfo -ho '%D %t'", folder, variables, False) == "2 idle\n",
            lambda: [log.read_text() for log in folder.glob("*.log")],
        )
        yield variables


@pytest.fixture
def shell(cluster, tmp_path):
    recipes.write_recipes(tmp_path)
    yield partial(recipes.shell, folder=tmp_path, variables=cluster)
    recipes.shell("scancel --user root", tmp_path, cluster)


class BatchJob:
    def __init__(self, shell, folder, script):
        self.shell, self.folder = shell, folder
        self.id = shell(f"sbatch --parsable {script}").strip()

    def output(self):
        return (self.folder / f"slurm-{self.id}.out").read_text()

    def state(self):
        return self.shell(f"squeue --states all -hj {self.id} -o %T").strip()

    def wait_until(self, condition):
        wait_until(lambda: condition() or self.state() in ("FAILED", "COMPLETED"), self.output)
        assert condition(), self.output()

    def wait_for_step(self, step, replicas):
        self.wait_until(
            lambda: sum(step in steps for steps in steps_taken(self.folder).values()) == replicas
        )

    def near_its_time_limit(self):
        """Slurm itself then sends `--signal`, at its next look. The next run has time again."""
        self.shell(f"scontrol update JobId={self.id} TimeLimit=2")
        self.wait_until(lambda: self.state() == "PENDING")
        self.shell(f"scontrol update JobId={self.id} TimeLimit=240")

    def finish(self):
        self.wait_until(lambda: self.state() == "COMPLETED")
        assert "ShoalWarning" not in self.output()
        assert "Traceback" not in self.output()


def test_a_job_that_is_requeued_twice_ends_with_the_unbroken_runs_weights(shell, tmp_path):
    shell("srun --nodes 2 --ntasks-per-node 2 python train.py")
    (tmp_path / "run").rename(unbroken := tmp_path / "unbroken")
    recipes.assert_trained_as_one_process(unbroken)
    for log in tmp_path.glob("steps-*"):
        log.unlink()

    for step in 4, 17:  # In mid-epoch, and where no checkpoint is due.
        (tmp_path / f"wait-at-{step}").touch()
    job = BatchJob(shell, tmp_path, "train.sbatch")
    job.wait_for_step(4, replicas=4)
    job.near_its_time_limit()
    job.wait_for_step(17, replicas=4)
    shell(f"scontrol requeue {job.id}")  # As preemption does: SIGTERM to everything.
    job.finish()

    assert "Restarts=2" in shell(f"scontrol show job {job.id}")
    replicas = ["0-on-node1", "1-on-node1", "2-on-node2", "3-on-node2"]
    assert steps_taken(tmp_path) == dict.fromkeys(replicas, STEPS)  # None was taken twice.
    resumed = recipes.final_weights(tmp_path / "run")
    torch.testing.assert_close(resumed, recipes.final_weights(unbroken), rtol=0, atol=0)


def test_shoal_run_as_the_only_task_passes_the_signal_on(shell, tmp_path):
    (tmp_path / "wait-at-4").touch()
    job = BatchJob(shell, tmp_path, "--nodelist node1 one_node.sbatch")
    job.wait_for_step(4, replicas=3)
    job.near_its_time_limit()
    job.finish()
    assert list(steps_taken(tmp_path).values()) == [STEPS] * 3
    recipes.assert_trained_as_one_process(tmp_path / "run")


def test_a_cancelled_job_saves_and_is_not_requeued(shell, tmp_path):
    (tmp_path / "wait-at-4").touch()
    job = BatchJob(shell, tmp_path, "--nodes 1 train.sbatch")
    job.wait_for_step(4, replicas=2)
    shell(f"scancel {job.id}")
    job.wait_until(lambda: job.state() in ("CANCELLED", "PENDING"))
    assert job.state() == "CANCELLED"
    assert [path.name for path in tmp_path.glob("run/step-*")] == ["step-000000004"], job.output()


def jobs_found(folder):
    """What Shoal makes of the variables that each process saved, by rank."""
    jobs = []
    for path in folder.glob("variables-*"):
        variables = dict(entry.split("=", 1) for entry in path.read_text().split("\0")[:-1])
        with mock.patch.dict(os.environ, variables, clear=True):
            jobs.append(find_job())
    return sorted(jobs, key=lambda job: job.rank)


@pytest.mark.parametrize(
    ("start", "host", "local_ranks"),
    [
        ("srun -N2 -n3", "node1", [0, 1, 0]),
        ("srun -N2 --ntasks-per-node 2 --distribution cyclic", "node1", [0, 0, 1, 1]),
        ("srun -N2 -n2 --mpi pmi2", "node1", [0, 0]),
        ("srun -N1 -n3", "127.0.0.1", [0, 1, 2]),
        ("salloc -N2 -n8 srun -N1 -n2 --relative 1", "127.0.0.1", [0, 1]),
        ("salloc -N2 --ntasks-per-node 2 srun -N1 -n1 --ntasks-per-node 1", None, [0]),
        ("srun -n1 -w node1 : -n2 -w node2", "node1", [0, 0, 1]),
    ],
)
def test_the_tasks_of_a_step_find_their_places(shell, tmp_path, start, host, local_ranks):
    shell(f"{start} {SAVE_VARIABLES}")
    jobs = jobs_found(tmp_path)
    assert [(job.rank, job.local_rank) for job in jobs] == list(enumerate(local_ranks))
    assert {(job.size, job.host) for job in jobs} == {(len(local_ranks), host)}
    assert len({(job.port, job.run_id) for job in jobs}) == 1


@pytest.mark.parametrize(
    ("options", "start", "told"),
    [
        ("-N2 -n4", "", pytest.raises(ValueError, match="allocated 4 tasks")),
        ("-N2", "", pytest.raises(ValueError, match="gave this job 2 nodes")),
        ("-N2 --ntasks-per-node 2", "srun -N1 -n1", pytest.raises(ValueError, match="2 a node")),
    ],
    ids=["tasks without srun", "nodes without srun", "counts that disagree"],
)
def test_a_batch_script_that_would_train_alone_is_told(shell, tmp_path, options, start, told):
    (tmp_path / "script").write_text(f"#!/bin/sh\n{start} {SAVE_VARIABLES}\n")
    shell(f"sbatch --wait {options} script")
    with told:
        jobs_found(tmp_path)
