"""The benchmarks of language models, on tiny settings."""

import re

import pytest

from shoal.bench import language


@pytest.mark.extra
def test_trainers_are_timed_on_text_in_both_orders(capsys):
    report = language.text(rounds=1, sigma=[0.5], width=8)
    assert list(report.cases["0.5"]) == ["Shoal", "DDP", "grouped"]
    assert re.search(r"speed over DDP.*speed over grouped", capsys.readouterr().out)


@pytest.mark.extra
def test_each_search_is_timed_beside_parts_and_one_process():
    report = language.generate(rounds=1, seconds=0.001, tokens=2, width=8)
    assert list(report.cases) == ["greedy", "sampled", "beam"]
    assert report.peers == ["parts", "one"]


@pytest.mark.slow
def test_an_unknown_search_is_refused_before_any_job_starts():
    with pytest.raises(ValueError, match="Use one of greedy, sampled, beam"):
        language.generate(search=["best"])
