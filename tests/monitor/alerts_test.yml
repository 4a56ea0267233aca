# For `promtool test rules`. Each alert must fire for the unhealthy instance, and not for a healthy one with similar metrics.
rule_files: [../../docker/prometheus/alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="tidemill", instance="unhealthy"}', values: 1 0x9}
      - {series: 'up{job="tidemill", instance="restarted"}', values: 1 1 1 1 1 0 1}
      - {series: 'tidemill_heartbeat_timestamp_seconds{instance="unhealthy"}', values: 0x9}
      - {series: 'tidemill_heartbeat_timestamp_seconds{instance="idle"}', values: 0+60x9}
      - {series: 'tidemill_health_condition{instance="unhealthy", state="no_labels"}', values: 0 1x9}
      - {series: 'tidemill_health_condition{instance="healthy", state="no_labels"}', values: 0x9}
    alert_rule_test:
      - alertname: TidemillDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: tidemill, instance: unhealthy, severity: page}
            exp_annotations: {summary: The run does not respond to scrapes.}
      - alertname: TidemillStalled
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: unhealthy, severity: page}
            exp_annotations: {summary: The engine has stopped processing steps.}
      - alertname: TidemillLabelsStopped
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: unhealthy, state: no_labels, severity: page}
            exp_annotations: {summary: "Events arrive, but labels have stopped."}

  - interval: 1m
    input_series:
      - {series: 'tidemill_loss{instance="unhealthy", window="recent"}', values: 0.7x20}
      - {series: 'tidemill_base_rate_loss{instance="unhealthy", window="recent"}', values: 0.5x20}
      - {series: 'tidemill_loss_standard_error{instance="unhealthy", window="recent"}', values: 0.01x20}
      - {series: 'tidemill_judged_events{instance="unhealthy", window="recent"}', values: 20000x20}
      - {series: 'tidemill_loss{instance="noisy", window="recent"}', values: 0.7x20}
      - {series: 'tidemill_base_rate_loss{instance="noisy", window="recent"}', values: 0.5x20}
      - {series: 'tidemill_loss_standard_error{instance="noisy", window="recent"}', values: 0.1x20}
      - {series: 'tidemill_judged_events{instance="noisy", window="recent"}', values: 20000x20}
      - {series: 'tidemill_loss{instance="frozen", window="frozen_recent"}', values: 0.85x20}
      - {series: 'tidemill_base_rate_loss{instance="frozen", window="frozen_recent"}', values: 0.68x20}
      - {series: 'tidemill_loss_standard_error{instance="frozen", window="frozen_recent"}', values: 0.01x20}
      - {series: 'tidemill_judged_events{instance="frozen", window="frozen_recent"}', values: 5000x20}
      - {series: 'tidemill_drift_open_incidents{kind="concept"}', values: 1x20}
      - {series: 'tidemill_drift_open_incidents{kind="label"}', values: 0x20}
      - {series: 'tidemill_drift_incident_feature{feature="price"}', values: 1x20}
      - {series: 'tidemill_drift_incident_feature{feature="brief"}', values: _x12 1x8}
    alert_rule_test:
      - alertname: TidemillWorseThanBaseRate
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: unhealthy, window: recent, severity: page}
            exp_annotations: {summary: The loss is higher than that of always predicting the mean label.}
          - exp_labels: {instance: frozen, window: frozen_recent, severity: page}
            exp_annotations: {summary: The loss is higher than that of always predicting the mean label.}
      - alertname: TidemillConceptDrift
        eval_time: 15m
        exp_alerts:
          - exp_labels: {kind: concept, severity: ticket}
            exp_annotations: {summary: A concept incident is open.}
      - alertname: TidemillFeatureDrift
        eval_time: 15m
        exp_alerts:
          - exp_labels: {feature: price, severity: ticket}
            exp_annotations: {summary: The column price has changed.}

  - interval: 1m
    input_series:
      - {series: 'tidemill_events_total{instance="unhealthy"}', values: 0+600x300}
      - {series: 'tidemill_rejected_total{instance="unhealthy"}', values: 0+60x300}
      - {series: 'tidemill_lag_events{instance="unhealthy"}', values: 5000+100x300}
      - {series: 'tidemill_snapshot_age_seconds{instance="unhealthy"}', values: 0+60x300}
      - {series: 'tidemill_paused{instance="unhealthy"}', values: 1x300}
      - {series: 'tidemill_events_total{instance="catching up"}', values: 0+600x300}
      - {series: 'tidemill_rejected_total{instance="catching up"}', values: 0+1x300}
      - {series: 'tidemill_lag_events{instance="catching up"}', values: 90000-100x300}
      - {series: 'tidemill_events_total{instance="idle"}', values: 7x300}
      - {series: 'tidemill_rejected_total{instance="idle"}', values: 7x300}
      - {series: 'tidemill_lag_events{instance="idle"}', values: 0x300}
      - {series: 'tidemill_snapshot_age_seconds{instance="idle"}', values: 0+60x300}
    alert_rule_test:
      - alertname: TidemillRejecting
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: unhealthy, severity: page}
            exp_annotations: {summary: Over 5% of records are being rejected.}
      - alertname: TidemillFallingBehind
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: unhealthy, severity: ticket}
            exp_annotations: {summary: The run is over five minutes behind and is not catching up.}
      - alertname: TidemillSnapshotOld
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: unhealthy, severity: ticket}
            exp_annotations: {summary: "Events arrive, but there has been no snapshot for half an hour."}
      - {alertname: TidemillPaused, eval_time: 3h, exp_alerts: []}
      - alertname: TidemillPaused
        eval_time: 5h
        exp_alerts:
          - exp_labels: {instance: unhealthy, severity: ticket}
            exp_annotations: {summary: Learning has been paused for four hours.}

  - interval: 1m
    input_series:
      - {series: 'tidemill_health_condition{instance="unhealthy", state="one_class"}', values: 1x300}
      - {series: 'tidemill_health_condition{instance="recovered", state="one_class"}', values: 1x3 0x296}
      - {series: 'tidemill_health_condition{instance="unhealthy", state="not_running"}', values: 1x300}
      - {series: 'tidemill_health_condition{instance="recovered", state="not_running"}', values: 1x3 0x296}
      - {series: 'tidemill_health_condition{instance="unhealthy", state="stopped"}', values: 1x300}
      - {series: 'tidemill_health_condition{instance="recovered", state="stopped"}', values: 1x3 0x296}
      - {series: 'tidemill_health_condition{instance="unhealthy", state="held_back"}', values: 1x300}
      - {series: 'tidemill_health_condition{instance="recovered", state="held_back"}', values: 1x3 0x296}
      - {series: 'tidemill_health_condition{instance="unhealthy", state="not_checked"}', values: 1x300}
      - {series: 'tidemill_health_condition{instance="recovered", state="not_checked"}', values: 1x3 0x296}
    alert_rule_test:
      - alertname: TidemillOneClass
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: unhealthy, state: one_class, severity: page}
            exp_annotations: {summary: "Recent labels are all of one class, which the long-run rate cannot explain."}
      - alertname: TidemillNotRunning
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: unhealthy, state: not_running, severity: page}
            exp_annotations: {summary: "The model is served, but its run is not running."}
          - exp_labels: {instance: unhealthy, state: stopped, severity: page}
            exp_annotations: {summary: "The model is served, but its run is not running."}
      - alertname: TidemillHeldBack
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: unhealthy, state: held_back, severity: ticket}
            exp_annotations: {summary: "New snapshots are held back, so an older model is served."}
      - {alertname: TidemillDriftNotChecked, eval_time: 3h, exp_alerts: []}
      - alertname: TidemillDriftNotChecked
        eval_time: 5h
        exp_alerts:
          - exp_labels: {instance: unhealthy, state: not_checked, severity: ticket}
            exp_annotations: {summary: "Drift has not been checked for four hours."}
