"""Builds the main model and the challengers of a run."""

from tidemill.engine.blend import BlendStage
from tidemill.engine.factory import build_learner, validate_model
from tidemill.engine.model import ModelContext, PrequentialModel
from tidemill.errors import UsageError
from tidemill.settings.buckets import supports_early_learning
from tidemill.settings.learning import MAIN, ChallengerSettings, ModelSettings

MAX_CHALLENGERS = 32
_MAIN_QUEUE = "scores"
_TASK_NAMES = {"binary": "one of two classes", "number": "a number", "count": "a count", "classes": "a class"}


def build_models(context: ModelContext) -> dict[str, PrequentialModel]:
    """Return the models of `context.settings` by name, or raise `UsageError` for one that cannot run."""
    settings = context.settings
    if settings.model.kind == "path":
        raise UsageError("model.kind=path is for challengers. To fit a path once, use `tidemill path`.")
    if len(settings.challengers) > MAX_CHALLENGERS:
        raise UsageError(
            f"A run takes at most {MAX_CHALLENGERS} challengers, not {len(settings.challengers)}."
        )
    if MAIN in settings.challengers:
        raise UsageError(f"{MAIN} is the name of the main model. Give the challenger another.")
    main_settings = ChallengerSettings(model=settings.model, sampler=settings.sampler)
    models = {MAIN: _build_model(main_settings, context, _MAIN_QUEUE)}
    for name, challenger in settings.challengers.items():
        try:
            _validate_challenger(challenger, settings.model)
            models[name] = _build_model(challenger, context.for_challenger(name), f"scores-{len(models)}")
            if (task := models[name].learner.task) != (main_task := models[MAIN].learner.task):
                raise UsageError(
                    f"It predicts {_TASK_NAMES[task]}, and the main model {_TASK_NAMES[main_task]}."
                )
        except UsageError as error:
            raise UsageError(f"The challenger {name} cannot run. {error}") from error
    return models


def _validate_challenger(challenger: ChallengerSettings, main: ModelSettings) -> None:
    if "none" in (challenger.model.resolved_target, main.resolved_target):
        raise UsageError("Models are compared by their loss, so none can be one that learns with no labels.")
    if challenger.model.error_bars != "none" or (challenger.promote and main.error_bars != "none"):
        raise UsageError("Only the main model can have error bars, and it cannot then be replaced.")


def _build_model(spec: ChallengerSettings, context: ModelContext, queue_name: str) -> PrequentialModel:
    settings = context.settings
    # Labels are encoded once for all models, so the main model's class limit applies.
    model = spec.model.model_copy(update={"max_classes": settings.model.max_classes})
    validate_model(model, spec.sampler)
    if model.is_adapter:
        from tidemill.engine.external_model import ExternalModel

        return ExternalModel(model, spec.sampler, context, queue_name)
    if model.kind == "path":
        from tidemill.engine.path_model import PeriodicPathModel

        return PeriodicPathModel(spec, context, queue_name)
    # Huge pages make a whole table resident, so only the main model uses them.
    bits, seed, is_main = settings.features.bits, settings.engine.seed, queue_name == _MAIN_QUEUE
    stages: list[BlendStage] = []
    if context.preprocessor.bucket_edges and supports_early_learning(model, spec.sampler):
        from tidemill.engine.hazards import HazardStage

        stages.append(HazardStage(settings, context.preprocessor, context.directory))
    if model.kind == "boosted":
        from tidemill.engine.boosting import TreeStage

        stages.append(TreeStage(model, settings, context.preprocessor, context.directory))
        model = model.model_copy(update={"kind": "logistic" if model.task == "binary" else "linear"})
    learner = build_learner(model, spec.sampler, bits, seed, huge_pages=is_main and context.uses_huge_pages)
    return PrequentialModel(learner, context, queue_name, stages)
