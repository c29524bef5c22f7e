"""The benchmarks in the repository's own folder."""

import pytest

from benchmarks import tasks
from benchmarks.__main__ import WAYS, wide


@pytest.mark.extra
@pytest.mark.parametrize("name", tasks.TASKS)
def test_each_task_reaches_its_models_weights(name):
    task = tasks.TASKS[name]()
    batch = task.collate([task.make_row() for _ in range(2)])
    for model, loss in task.losses.items():
        loss(*task.losses, **batch).backward()
        assert all(each.grad.isfinite().all() for each in model.parameters() if each.requires_grad)


@pytest.mark.extra
@pytest.mark.parametrize("way", WAYS)
def test_each_way_is_timed(way, capsys):
    task = "vit" if way == "transformers" else "forecast"
    wide(way=[way], task=[task], rounds=1, seconds=0.001)
    assert "speed over" in capsys.readouterr().out
