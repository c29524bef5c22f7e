"""`shoal run --profile`. The times asserted on are sleeps, far above any noise."""

import json
import os

import pytest

import shoal
from shoal.cli.profile import profiling, sum_up
from shoal.strategies import local
from tests.support.harness import execute, outcomes, script

SECOND = 10**9


@pytest.mark.slow
def test_a_slow_loader_is_named_and_traced(tmp_path):
    source = """
        import time, torch, shoal
        strategy = shoal.auto_strategy()

        def collate(rows):
            time.sleep(0.2 * strategy.replica_id)
            return torch.stack(rows)

        model = torch.nn.Linear(2, 2)
        model, optimizer = strategy.prepare(model, torch.optim.SGD(model.parameters()))
        loader = torch.utils.data.DataLoader(torch.ones(40, 2), 4, collate_fn=collate)
        for x in strategy.distribute_dataset(loader):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
    """
    folder = tmp_path / "new/profile"
    result = execute(
        "_shoal_command", "run", "-n", 2, "--profile", folder, script(tmp_path, source)
    )
    assert result.returncode == 0, result.stderr
    assert "The straggler is replica 1" in result.stderr
    assert "mostly in data" in result.stderr
    assert (folder / "profile.txt").read_text() in result.stderr

    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    assert {e["cat"] for e in events if "cat" in e} == {"data", "compute", "exchange", "waiting"}
    waits, late = (
        [e for e in events if (e["pid"], e["name"]) == (pid, "waiting: backward()")]
        for pid in (1, 2)
    )
    assert len(waits) == len(late) >= 10  # A few backwards also compare their losses.
    for own, other in zip(waits, late, strict=True):  # Neither leaves before the other has come.
        assert max(own["ts"], other["ts"]) <= min(e["ts"] + e["dur"] for e in (own, other))


def leave_record(folder, replica, size, offset=0, generation=1, **seconds):
    totals = {kind: value * SECOND for kind, value in seconds.items()}
    spans = [["exchange", "x", SECOND - offset, 2 * SECOND - offset]]
    record = {"replicas": [replica], "size": size, "offset": offset, "start": -offset}
    threads = [
        {"name": "MainThread", "totals": totals, "spans": spans},
        {"name": "shoal-lane", "totals": {"exchange": 5 * SECOND}, "spans": []},
    ]
    record |= {"end": 10 * SECOND - offset, "threads": threads, "generation": generation}
    (folder / f"shoal-replica-{replica}.json").write_text(json.dumps(record))


def test_the_table_adds_up_and_clocks_are_brought_together(tmp_path):
    leave_record(tmp_path, 2, 3, generation=0)
    os.utime(tmp_path / "shoal-replica-2.json", (0, 0))
    leave_record(tmp_path, 0, 3, data=1, exchange=2, waiting=3)
    leave_record(tmp_path, 1, 3, offset=77 * SECOND, data=1, exchange=2, waiting=2.5)
    lines = sum_up(tmp_path).splitlines()
    assert lines[2].split()[2::2] == ["1.00", "4.00", "2.00", "3.00"]
    assert lines[4] == "No replica straggles."
    assert "no record of replica 2" in lines[5]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["ts"] for event in events if event["name"] == "exchange: x"] == [1e6, 1e6]


def test_hosts_measure_the_difference_between_their_clocks():
    def offset():
        strategy, clock = shoal.auto_strategy(), local.time.monotonic_ns
        local.time.monotonic_ns = lambda: clock() + 100 * SECOND * strategy.replica_id
        return round(local._clock_offset(strategy._local.workers) / SECOND)

    assert outcomes(2, offset, env=lambda rank: {"SHOAL_HOST": str(rank)}) == [0, -100]


def test_an_earlier_profile_is_not_passed_off_as_this_one(tmp_path, capsys):
    leave_record(tmp_path, 0, 1)
    with profiling(tmp_path):
        pass
    assert "there is no profile" in capsys.readouterr().err
    with pytest.raises(ValueError, match="needs a folder"), profiling(tmp_path / "profile.txt"):
        pass
