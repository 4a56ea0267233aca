import pytest

from tidemill import concurrency
from tidemill.concurrency import TokenBucket


class FakeClock:
    def __init__(self):
        self.now, self.sleep_durations = 100.0, []

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.sleep_durations.append(seconds)
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(concurrency, "time", clock := FakeClock())  # `acquire` calls `time.sleep`.
    return clock


def test_refill_adds_tokens_at_the_rate_up_to_the_capacity(clock):
    bucket, balances = TokenBucket(rate=10, capacity=25, clock=clock), []
    for elapsed_seconds in (0, 0.5, 1, 60):
        clock.now += elapsed_seconds
        bucket.refill()
        balances.append(bucket.tokens)
    assert balances == [0, 5, 15, 25]


def test_initial_balance_above_the_capacity_is_kept_but_does_not_grow(clock):
    bucket = TokenBucket(rate=10, capacity=5, tokens=50, clock=clock)
    clock.now += 1
    bucket.refill()
    assert bucket.tokens == 50


def test_acquire_sleeps_only_for_the_deficit_of_earlier_calls(clock):
    bucket = TokenBucket(rate=10, tokens=5, clock=clock)
    bucket.acquire(25)
    assert (bucket.tokens, clock.sleep_durations) == (-20, [])
    clock.now += 0.5
    bucket.acquire(1)
    assert clock.sleep_durations == [1.5]


def test_repeated_acquire_sustains_the_rate(clock):
    bucket = TokenBucket(rate=100, capacity=0, clock=clock)
    for _ in range(5):
        bucket.acquire(50)
    assert clock.sleep_durations == [0.5] * 4


@pytest.mark.parametrize(("capacity", "expected_sleep_count"), [(0, 3), (20, 1), (float("inf"), 0)])
def test_capacity_limits_the_burst_after_an_idle_period(clock, capacity, expected_sleep_count):
    bucket = TokenBucket(rate=10, capacity=capacity, clock=clock)
    clock.now += 60
    for _ in range(4):
        bucket.acquire(10)
    assert clock.sleep_durations == [1] * expected_sleep_count
