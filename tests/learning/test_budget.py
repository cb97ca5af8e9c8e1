"""Step schedules under a time limit."""

from vacua.learning.budget import Budget


def test_expired_budget_yields_no_steps():
    assert len(list(Budget(time_limit=1e9).iterate_steps(5))) == 5
    assert not list(Budget(time_limit=1, start_time=-1e9).iterate_steps(5))
