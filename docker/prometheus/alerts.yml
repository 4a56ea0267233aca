# Severity `page`: predictions are wrong or unavailable now. Severity `ticket`: not urgent.
groups:
  - name: tidemill
    rules:
      - alert: TidemillDown
        expr: up{job="tidemill"} == 0
        for: 2m
        labels: {severity: page}
        annotations: {summary: The run does not respond to scrapes.}

      - alert: TidemillStalled
        expr: time() - tidemill_heartbeat_timestamp_seconds > 120
        for: 2m
        labels: {severity: page}
        annotations: {summary: The engine has stopped processing steps.}

      - alert: TidemillWorseThanBaseRate
        expr: >-
          tidemill_loss{window=~"recent|frozen_recent"} > 1.02 * tidemill_base_rate_loss + 3 * tidemill_loss_standard_error
          and tidemill_judged_events >= 1000
        for: 10m
        labels: {severity: page}
        annotations: {summary: The loss is higher than that of always predicting the mean label.}

      - alert: TidemillLabelsStopped
        expr: tidemill_health_condition{state="no_labels"} == 1
        for: 2m
        labels: {severity: page}
        annotations: {summary: "Events arrive, but labels have stopped."}

      - alert: TidemillOneClass
        expr: tidemill_health_condition{state="one_class"} == 1
        for: 2m
        labels: {severity: page}
        annotations: {summary: "Recent labels are all of one class, which the long-run rate cannot explain."}

      - alert: TidemillNotRunning
        expr: tidemill_health_condition{state=~"not_running|stopped"} == 1
        for: 10m
        labels: {severity: page}
        annotations: {summary: "The model is served, but its run is not running."}

      - alert: TidemillRejecting
        expr: rate(tidemill_rejected_total[5m]) > 0.05 * rate(tidemill_events_total[5m])
        for: 10m
        labels: {severity: page}
        annotations: {summary: Over 5% of records are being rejected.}

      - alert: TidemillConceptDrift
        expr: tidemill_drift_open_incidents{kind=~"concept|label|new_field|skew"} > 0
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: "A {{ $labels.kind }} incident is open."}

      - alert: TidemillFeatureDrift
        expr: tidemill_drift_incident_feature == 1
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: "The column {{ $labels.feature }} has changed."}

      - alert: TidemillFallingBehind
        expr: tidemill_lag_events > 300 * rate(tidemill_events_total[5m]) and deriv(tidemill_lag_events[5m]) >= 0
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: The run is over five minutes behind and is not catching up.}

      - alert: TidemillSnapshotOld
        expr: tidemill_snapshot_age_seconds > 1800 and increase(tidemill_events_total[30m]) > 0
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: "Events arrive, but there has been no snapshot for half an hour."}

      - alert: TidemillHeldBack
        expr: tidemill_health_condition{state="held_back"} == 1
        for: 15m
        labels: {severity: ticket}
        annotations: {summary: "New snapshots are held back, so an older model is served."}

      - alert: TidemillDriftNotChecked
        expr: tidemill_health_condition{state="not_checked"} == 1
        for: 4h
        labels: {severity: ticket}
        annotations: {summary: Drift has not been checked for four hours.}

      - alert: TidemillPaused
        expr: tidemill_paused == 1
        for: 4h
        labels: {severity: ticket}
        annotations: {summary: Learning has been paused for four hours.}
