"""Breakers, health checks, back-off and balancing."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorherd.coordinator.balancing import Candidate, choose
from tensorherd.coordinator.breakers import Breaker, Health
from tensorherd.retries import RESERVE, Backoff, Budget
from tensorherd.specs import DeploymentSpec

SPEC = DeploymentSpec.parse({"model": "org/m"})


def after(breaker, now, outcomes):
    for succeeded in outcomes:
        breaker.record(SPEC, now, succeeded=bool(succeeded))
    return breaker.state(SPEC, now)


def test_a_breaker_opens_after_five_failures_in_a_row_for_a_minute_then_takes_three_trials():
    breaker = Breaker()
    assert [after(breaker, 0, [0, 0, 0, 0, 1, 0, 0, 0, 0]), after(breaker, 0, [0])] == ["closed", "open"]
    assert [breaker.admits(SPEC, *each) for each in ((59, 0), (60, 2), (60, 3))] == [False, True, False]
    assert [after(breaker, 60, [1, 1, 0]), after(breaker, 119, [1, 1, 1])] == ["open", "open"]
    assert [after(breaker, 120, [1, 1]), after(breaker, 120, [1])] == ["half-open", "closed"]


def test_three_failed_checks_take_a_replica_out_and_two_passed_bring_it_back():
    health, verdicts = Health(), ""
    for passed in "0010001011":
        health.record(SPEC, passed=passed == "1")
        verdicts += str(int(health.healthy))
    assert verdicts == "1111100001"


@pytest.mark.parametrize(
    ("growth", "delays"), [("fixed", [1, 1, 1, 1]), ("linear", [1, 2, 3, 6]), ("exponential", [1, 2, 4, 6])]
)
def test_each_back_off_grows_as_named_up_to_its_longest(growth, delays):
    backoff = Backoff(growth, first=1, longest=6, jitter=0.25)
    assert [backoff.delay(retry, 0) for retry in (1, 2, 3, 10**6)] == delays
    assert backoff.delay(1, 1) == 0.75


def test_retries_beyond_the_reserve_must_be_earned():
    budget = Budget()
    assert sum(budget.spend() for _ in range(3 * RESERVE)) == RESERVE
    for _ in range(8):
        budget.earn(0.25)
    assert sum(budget.spend() for _ in range(9)) == 2


PLAIN = Candidate("a", ("a",), requests=2, due=2, response_seconds=2, kv_share=0.5, host_load=0.5)


@pytest.mark.parametrize(
    ("policy", "better"),
    [
        ("least-loaded", {"requests": 1}),
        ("weighted", {"due": 1}),
        ("response-time", {"response_seconds": 1}),
        ("resources", {"kv_share": 0.1}),
        ("resources", {"host_load": 0.1}),
    ],
)
def test_each_policy_prefers_what_it_is_named_for(policy, better):
    other = replace(PLAIN, id="b", **better)
    assert [choose([PLAIN, other], each, "").id for each in (policy, "round-robin")] == ["b", "a"]


@given(st.text(min_size=1, alphabet=st.characters(codec="utf-8")), st.integers(0, 4))
def test_a_session_moves_only_when_its_own_replica_goes(key, gone):
    replicas = [replace(PLAIN, id=name) for name in "abcde"]
    before, lost = choose(replicas, "least-loaded", key), replicas.pop(gone)
    assert before == lost or choose(replicas[::-1], "least-loaded", key) == before
