"""Simulated card transactions and their chargebacks, for `tidemill demo --scenario fraud`."""

import numpy as np
import pyarrow as pa

_DAY_SECONDS, _DAY_COUNT, _START_SECONDS = 86_400, 60, 1_767_225_600
_CARD_COUNT, _MERCHANT_COUNT, _PURCHASE_COUNT = 4000, 1500, 200_000
_STOLEN_CARD_COUNT, _PURCHASES_PER_THEFT = 150, 6
_BREACHED_MERCHANT_COUNT, _BREACH_DAYS = 20, 15
_MAX_REPORT_DAYS = 7


def simulate_transactions(seed: int = 0) -> tuple[pa.Table, pa.Table]:
    """Return the transactions and the chargebacks, each in time order.

    Neither cause of fraud is plain from one transaction. A thief spends several times a card's usual
    amount within hours. At a breached merchant, most purchases are fraudulent for two weeks.
    """
    random, duration = np.random.default_rng(seed), _DAY_COUNT * _DAY_SECONDS
    usual_amounts = random.lognormal(3.3, 0.8, _CARD_COUNT)
    stolen_cards = np.repeat(random.choice(_CARD_COUNT, _STOLEN_CARD_COUNT), _PURCHASES_PER_THEFT)
    theft_times = np.repeat(random.uniform(0, duration, _STOLEN_CARD_COUNT), _PURCHASES_PER_THEFT)
    theft_times += random.exponential(2 * 3600, len(theft_times))
    cards = np.concatenate([random.integers(_CARD_COUNT, size=_PURCHASE_COUNT), stolen_cards])
    times = np.concatenate([random.uniform(0, duration, _PURCHASE_COUNT), theft_times])
    is_theft, count = np.arange(len(cards)) >= _PURCHASE_COUNT, len(cards)
    amounts = usual_amounts[cards] * random.lognormal(1.1 * is_theft, 0.4)
    merchants, is_online = (
        random.integers(_MERCHANT_COUNT, size=count),
        random.random(count) < 0.25 + 0.5 * is_theft,
    )
    breach_starts = np.full(_MERCHANT_COUNT, np.inf)
    breach_starts[:_BREACHED_MERCHANT_COUNT] = random.uniform(0, duration, _BREACHED_MERCHANT_COUNT)
    breach_days = (times - breach_starts[merchants]) / _DAY_SECONDS
    is_fraud = is_theft | (breach_days > 0) & (breach_days < _BREACH_DAYS) & (random.random(count) < 0.9)
    report_times = times + _DAY_SECONDS * _MAX_REPORT_DAYS * random.beta(1.5, 3, count)
    order = np.argsort(times)
    transactions = {
        "id": np.arange(count),
        "time": _to_timestamps(times[order]),
        "card": cards[order],
        "merchant": merchants[order],
        "amount": amounts[order].round(2),
        "channel": np.where(is_online[order], "online", "store"),
    }
    chargebacks = {
        "id": transactions["id"],
        "time": _to_timestamps(report_times[order]),
        "label": np.ones(count, int),
    }
    return pa.table(transactions), pa.table(chargebacks).filter(is_fraud[order]).sort_by("time")


def _to_timestamps(seconds: np.ndarray) -> pa.Array:
    return pa.array(_START_SECONDS + seconds.astype(np.int64), pa.timestamp("s", "UTC"))
