"""The benchmarks in the repository's own folder."""

import pytest
import torch

from benchmarks import results
from benchmarks.__main__ import wide
from benchmarks.ways import TASKS, WAYS

LARGE = {name for name in TASKS if name[-1] == "m" and name[-2].isdigit()}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_has_ten_tasks_of_which_two_are_large(way):
    names = set(WAYS[way].tasks.split())
    assert names <= set(TASKS)
    assert len(names) >= 10
    assert len(names & LARGE) >= 2


def test_the_table_has_the_last_result_of_each_task_and_way(tmp_path):
    file, small = tmp_path / "wide.jsonl", {"parameters": 2e5}
    results.append(file, "loader", "vae", error="It stopped.")
    results.append(file, "loader", "gan", error="It stopped.")
    results.append(file, "generate", "t5", parameters=3e6, seconds={"whole": [2], "parts": [1]})
    seconds = {"whole": [1, 2, 4], "DDP": [3, 2, 8], "one": [1, 2, 4]}
    results.append(file, "loader", "vae", **small, seconds=seconds)
    assert results.table(results.read(file)).splitlines() == [
        "| Model | Parameters | loader, over DDP / one | generate, over parts |",
        "| - | - | - | - |",
        "| vae | 0.2 M | 2.00 / 1.00 |  |",
        "| t5 | 3.0 M |  | 0.50 |",
        "",
        "gan failed under loader.",
    ]


@pytest.mark.extra
@pytest.mark.parametrize("name", sorted(LARGE))
def test_a_large_task_has_the_size_in_its_name(name):
    with torch.device("meta"):
        task = TASKS[name]()
    assert task.parameters / 1e6 == pytest.approx(int(name.rpartition("_")[2][:-1]), abs=0.6)


@pytest.mark.extra
@pytest.mark.parametrize("name", [name for name in TASKS if name not in LARGE])
def test_each_task_reaches_its_models_weights(name):
    task = TASKS[name]()
    batch = task.collate([task.make_row() for _ in range(2)])
    for model, loss in task.losses.items():
        loss(*task.losses, **batch).backward()
        assert all(each.grad.isfinite().all() for each in model.parameters() if each.requires_grad)


@pytest.mark.extra
@pytest.mark.parametrize("way", WAYS)
def test_each_way_is_timed(way, tmp_path):
    task, file = "neox" if way == "generate" else "vae", tmp_path / "wide.jsonl"
    wide([way], [task], rounds=1, seconds=0.001, file=file)
    assert "error" not in results.read(file)[way, task]


@pytest.mark.extra
def test_a_failure_is_recorded_and_the_rest_is_still_timed(tmp_path):
    file = tmp_path / "wide.jsonl"
    wide(["generate"], ["vae", "neox"], rounds=1, seconds=0.001, file=file)  # vae has no prompts.
    found = results.read(file)
    assert "error" in found["generate", "vae"]
    assert "seconds" in found["generate", "neox"]
