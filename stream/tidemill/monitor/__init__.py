"""Run monitoring: the dashboard, its HTML report and the Prometheus metrics."""
