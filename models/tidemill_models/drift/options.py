"""Parameters of drift detection."""

from typing import NamedTuple


class DriftOptions(NamedTuple):
    enabled: bool = True
    window: int = 2000
    """Rows between drift tests."""
    persistence: int = 3
    """Recent windows that are compared with the reference. A shift must appear in each of them."""
    sample_rate: float = 0.125
    """The fraction of rows that are sampled into the histograms."""
    threshold: float = 0.1
    """The minimum population stability index (PSI) that can open an incident."""
    significance: float = 1e-6
    """The significance level of one window's tests, before Bonferroni correction over the columns."""
    reference_reset_windows: int = 10
    """Windows after which a shifted distribution becomes the new reference."""
    max_columns: int = 2000
