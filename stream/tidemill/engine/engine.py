"""One step for every source: validate, encode, predict, join, sample, learn, evaluate."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias, cast

import numpy as np

from tidemill.commands import ChangeSettings, Command, Merge, Rollback, SetLearning
from tidemill.engine import outputs
from tidemill.engine.events import PreprocessedStep
from tidemill.engine.input_monitor import InputMonitor
from tidemill.engine.load_shedding import SheddingOptions
from tidemill.engine.model import ModelContext, StepPredictions
from tidemill.engine.model_factory import build_models
from tidemill.engine.predictor import AlertingPredictor
from tidemill.engine.preprocessor import Preprocessor
from tidemill.engine.recent import RecentEventBuffer, RecentEvents
from tidemill.engine.sample import RunSample
from tidemill.engine.selector import ModelSelector
from tidemill.errors import TidemillError, UsageError
from tidemill.protocols import Predictor, Summary
from tidemill.settings import Settings
from tidemill.settings.learning import DriftSettings
from tidemill.settings.live import apply_changes
from tidemill.steps import JsonObject, Output, Step
from tidemill_models.drift.incidents import IncidentRecord
from tidemill_models.drift.monitor import DriftMonitor, LabelledBatch, ScoredBatch
from tidemill_models.drift.options import DriftOptions
from tidemill_models.evaluation.alerts import AlertThreshold
from tidemill_models.features.encoder import Encoder
from tidemill_models.types import State

_REPORT_INTERVAL_SECONDS = 10.0
_MAX_SUMMARY_COLUMNS = 200

LearnedPart: TypeAlias = tuple[PreprocessedStep, StepPredictions | None, Output]


class Engine:
    """The same events give the same outputs and state, however they are divided into steps.

    `preprocess`, `learn` and `monitor` may each run on its own thread, in step order. Every other method, and
    any step with commands or a processing time, requires that all earlier steps have been monitored.

    Args:
        settings: The run's settings.
        directory: Where pending events and pickles are stored. With None they stay in memory.
        load_state: Returns the stored state that a `Rollback` or a `Merge` names.
        trust_pickle: Whether to load estimators that another process pickled.
        shedding: The clock and the initial budget that limit slow challengers.
    """

    def __init__(
        self,
        settings: Settings,
        directory: Path | None = None,
        *,
        load_state: Callable[[Rollback | Merge], State] | None = None,
        trust_pickle: bool = False,
        shedding: SheddingOptions | None = None,
    ) -> None:
        self._directory, self._load_state, self._trust_pickle = directory, load_state, trust_pickle
        self._shedding = shedding or SheddingOptions()
        self.last_command_id = 0
        self._last_report_time: float | None = None
        self._changes: list[JsonObject] = []
        self._build_components(settings)

    def _build_components(self, settings: Settings) -> None:
        self.settings, self.preprocessor = settings, Preprocessor(settings, self._directory)
        context = ModelContext(settings, self.preprocessor, self._directory, self._trust_pickle)
        self.selector = ModelSelector(build_models(context), context, self._shedding)
        self.input_monitor = InputMonitor(settings, self.preprocessor.columns)
        self.sample = RunSample(settings, self.preprocessor)
        self.drift = DriftMonitor(
            _get_drift_options(settings.drift),
            settings.model.task,
            is_sensitive=self.preprocessor.columns.is_sensitive,
            describe_token=self.preprocessor.encoder.get_category_name,
        )
        self._recent = RecentEventBuffer(settings.model.task)
        self.alerts = _build_alert_threshold(settings)

    @property
    def event_count(self) -> int:
        return self.preprocessor.event_validator.record_count

    @property
    def version(self) -> int:
        return self.selector.champion.served_version

    @property
    def pending_count(self) -> int:
        """The events that wait for their labels."""
        return self.preprocessor.join.pending_count if self.preprocessor.join else 0

    def process_step(self, step: Step) -> Output:
        return self.monitor(self.learn(self.preprocess(step)))

    def preprocess(self, step: Step) -> PreprocessedStep:
        """Apply the commands of `step`, then validate, join and encode its records."""
        for command in step.commands:
            self.apply_command(command)
        self.selector.check_loaded()
        result = self.preprocessor.preprocess(step)
        is_unsupervised = self.settings.model.resolved_target == "none"
        for part in (result, *result.continuations):
            if is_unsupervised and part.labelled and not self.preprocessor.is_paused:
                part.labelled = part.labelled._replace(training_labels=np.zeros(len(part.labelled.labels)))
        return result

    def learn(self, step: PreprocessedStep) -> list[LearnedPart]:
        """Predict, learn and evaluate the events of `step`."""
        return [self._learn_part(part) for part in (step, *step.continuations)]

    def monitor(self, parts: list[LearnedPart]) -> Output:
        """Sample a learned step and test it for drift. Later steps may be learned meanwhile."""
        return outputs.concatenate_outputs([self._monitor_part(*part) for part in parts])

    def _learn_part(self, step: PreprocessedStep) -> LearnedPart:
        self.selector.load_shedder.begin_step(step.commands, has_events=step.has_events)
        result = self.selector.predict_and_learn(step) if step.has_rows else None
        step.release_features()
        if result and self.alerts:
            scores = result.new_scores
            is_valid = (scores.versions > 0) & ~np.isnan(scores.predictions)
            result.extra_columns["alert"] = self.alerts.update(scores.predictions, is_valid)
        output = Output(rejected=step.rejected, incidents=step.incidents)
        output.processed_row_counts = self.selector.load_shedder.processed_row_counts
        return step, result, output

    def _monitor_part(self, step: PreprocessedStep, result: StepPredictions | None, output: Output) -> Output:
        preprocessor, now = self.preprocessor, step.now
        if result and (labelled := step.labelled):
            self.sample.add_events(labelled, result.labelled_scores.predictions)
            examples, labels = labelled.events.examples, labelled.labels
            self._recent.add_events(
                examples.table, labels, examples.weights, result.gate_predictions, labelled.label_rows
            )
        if result:
            output.incidents += self._update_drift_monitor(step, result)
            output.incidents += self.input_monitor.observe_step(step, result)
            output.incidents.sort(key=lambda incident: incident["row"])
            if step.new_events:
                output.predictions = outputs.build_predictions_table(
                    preprocessor, self.settings, step, result
                )
            if step.labelled and preprocessor.join:
                output.outcomes = outputs.build_outcomes_table(
                    preprocessor.label_encoder, step.labelled, result.labelled_scores
                )
        last_time = self._last_report_time or 0
        if step.new_events and now is not None and abs(now - last_time) >= _REPORT_INTERVAL_SECONDS:
            self._last_report_time = now
            output.reports.append({"kind": "report", "time": now, **self.get_summary()})
        return output

    def apply_command(self, command: Command) -> None:
        """Apply an operator's `command`. Load-shedding commands take effect in `learn`."""
        match command:
            case SetLearning():
                self.last_command_id, self.preprocessor.is_paused = command.id, command.kind == "pause"
            case Rollback() if self._load_state:
                self.last_command_id, state = command.id, self._load_state(command)
                self.preprocessor.restore_scalers(state["intake"])
                self.selector.restore_weights(state["champion"], state["sample"])
                self._recent.clear()
            case ChangeSettings():
                self._change_settings(command)
            case Rollback() | Merge():
                raise TidemillError(f"This engine cannot apply the command {command.kind!r}.")

    def _change_settings(self, command: ChangeSettings) -> None:
        """Load the state into new components, exactly as a resume with the new settings would."""
        self.last_command_id = command.id
        self._changes = [*self._changes, {"row": self.event_count, "settings": command.changes}]
        successor = copy.copy(self)
        successor._build_components(apply_changes(self.settings, [command.changes]))
        successor.set_state(self.get_state())
        vars(self).update(vars(successor))  # In one step, since other threads read the counts.

    def get_predictor(self) -> Predictor:
        predictor, aggregator = self.selector.champion.get_served_predictor(), self.preprocessor.aggregator
        if self.alerts:
            predictor = AlertingPredictor(predictor, self.alerts.threshold)
        return aggregator.wrap_predictor(predictor) if aggregator else predictor

    def get_recent_events(self) -> Sequence[RecentEvents]:
        return self._recent.get_events()

    def get_summary(self) -> Summary:
        preprocessor, main, evaluator = self.preprocessor, self.selector.main, self.selector.evaluator
        events, labels, encoder = (
            preprocessor.event_validator,
            preprocessor.label_validator,
            preprocessor.encoder,
        )
        summary = {
            "events": self.event_count,
            "learned": main.learned_count,
            "rejected": events.rejected_count,
            "model_version": self.version,
            "paused": preprocessor.is_paused,
            "sampling_rate": main.learned_count / main.eligible_count if main.eligible_count else None,
            **evaluator.metrics.get_summary(),
            **self.selector.get_summary(),
            "drift": self.input_monitor.extend_summary(self.drift.get_summary()),
        }
        join_counts, mismatches = self.get_join_counts(), encoder.columns["type_mismatches"]
        optional = {
            "frozen": evaluator.get_frozen_summary(),
            "served": self.input_monitor.get_served_summary(),
            "changes": self._changes,
            "aggregates": preprocessor.aggregator and preprocessor.aggregator.get_summary(),
            **{stage.name: stage.get_summary() for stage in self.selector.champion.stages},
            "events_since_label": self._count_events_since_label(),
            "label_run": self._describe_label_run(),
            "holdout": evaluator.holdout_metrics and evaluator.holdout_metrics.get_summary(),
            "labels": join_counts and join_counts | {"rejected": labels.rejected_count},
            "classes": list(preprocessor.label_encoder.classes),
            "rejected_by_reason": dict(events.rejection_counts + labels.rejection_counts),
            "column_kinds": _list_column_kinds(encoder),
            **(labels if preprocessor.join else events).label_counter.get_summary(
                self.settings.data.positive
            ),
            "misfits": {
                encoder.column_names[index]: int(mismatches[index]) for index in np.flatnonzero(mismatches)
            },
            "duplicates": preprocessor.duplicate_counter and preprocessor.duplicate_counter.duplicate_count,
            "dropped_cells": encoder.dropped_cell_count,
            "unused_columns": self.settings.data.features
            and sorted(filter(preprocessor.columns.is_unlisted, events.column_names)),
        }
        return cast(Summary, summary | {name: value for name, value in optional.items() if value})

    def get_join_counts(self) -> JsonObject:
        return dict(self.preprocessor.join.get_report()) if self.preprocessor.join else {}

    def get_join_usage(self) -> JsonObject:
        return dict(self.preprocessor.join.get_usage()) if self.preprocessor.join else {}

    def get_charts(self, feature_count: int) -> JsonObject:
        models, names = self.selector.models, self.selector.challenger_names
        return {
            "evaluation": self.selector.evaluator.metrics.get_report(),
            "frozen_history": self.selector.evaluator.frozen_metrics.get_history(),
            "challengers": {name: models[name].evaluator.metrics.get_history() for name in names},
            "drift": self.input_monitor.extend_summary(
                self.drift.get_report(self.preprocessor.encoder.get_category_name, feature_count)
            ),
        }

    def get_state(self) -> State:
        return {
            "intake": self.preprocessor.get_state(),
            "champion": self.selector.get_state(),
            "sample": self.sample.get_state(),
            "drift": self.drift.get_state(),
            "alerts": self.alerts and self.alerts.get_state(),
            "last_control": self.last_command_id,
            "changes": self._changes,
            "input_monitor": self.input_monitor.get_state(),
            "reported_at": self._last_report_time,
        }

    def set_state(self, state: State) -> None:
        self.preprocessor.set_state(state["intake"])
        self.selector.set_state(state["champion"], state["sample"])
        self.sample.set_state(state["sample"])
        self.drift.set_state(state["drift"])
        self._set_alert_state(state)
        self.input_monitor.set_state(state.get("input_monitor"), self.preprocessor.encoder.column_names)
        self._changes = state.get("changes", [])
        self.last_command_id, self._last_report_time = state["last_control"], state["reported_at"]

    def warm_start(self, state: State) -> None:
        """Take another run's model, drift references and pending events, but not its counts or metrics."""
        self.preprocessor.warm_start(state["intake"])
        self.selector.warm_start(state["champion"], state["sample"])
        self.drift.warm_start(state["drift"])
        self.input_monitor.set_state(None, self.preprocessor.encoder.column_names)
        self._set_alert_state(state)

    def _set_alert_state(self, state: State) -> None:
        if self.alerts and state.get("alerts"):  # `evaluation.alert_rate` may be new.
            self.alerts.set_state(state["alerts"])

    def _count_events_since_label(self) -> int:
        """Return the events read after the last inline label. A label join detects its own outages."""
        if not self.settings.data.label or self.preprocessor.join:
            return 0
        return self.event_count - 1 - self.selector.evaluator.metrics.last_row

    def _describe_label_run(self) -> JsonObject | None:
        if (run := self.selector.champion.get_label_run()) is None:
            return None
        classes = self.preprocessor.label_encoder.classes
        return run._asdict() | {"label": classes[run.label] if classes else run.label}

    def _update_drift_monitor(self, step: PreprocessedStep, result: StepPredictions) -> list[IncidentRecord]:
        scored = evaluated = None
        if events := step.new_events:
            scores = result.new_scores.predictions if self.settings.model.task == "count" else result.margins
            rows, times = events.examples.rows, events.examples.times
            scored = ScoredBatch(events.column_names, events.column_values, scores, rows, times)
        if labelled := step.labelled:
            events, predictions = labelled.events, result.labelled_scores.predictions
            evaluated = LabelledBatch(
                events.column_names, events.column_values, labelled.labels, predictions, labelled.label_rows
            )
        return self.drift.observe_step(scored, evaluated)


def _list_column_kinds(encoder: Encoder) -> dict[str, str]:
    """Return the kinds of the first columns, by name, that have had a value."""
    pairs = zip(encoder.get_column_kinds().items(), encoder.columns["present_count"].tolist(), strict=False)
    return dict(sorted(item for item, count in pairs if count)[:_MAX_SUMMARY_COLUMNS])


def _build_alert_threshold(settings: Settings) -> AlertThreshold | None:
    if not (rate := settings.evaluation.alert_rate):
        return None
    if settings.model.task != "binary":
        raise UsageError("evaluation.alert_rate needs a model of two classes.")
    return AlertThreshold(rate, settings.evaluation.window)


def _get_drift_options(settings: DriftSettings) -> DriftOptions:
    names = {"watched": "sample_rate", "settle": "reference_reset_windows"}
    return DriftOptions(**{names.get(key, key): value for key, value in settings.model_dump().items()})
