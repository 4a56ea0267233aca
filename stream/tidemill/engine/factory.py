"""Builds learners from their settings."""

from tidemill.errors import UsageError
from tidemill.schema.random_streams import RandomStream
from tidemill.settings import Settings
from tidemill.settings.learning import ModelSettings, SamplerSettings
from tidemill_models.learners import losses
from tidemill_models.learners.ensembles import ConfidenceIntervalEnsemble, FrozenPilot, PenaltySelector
from tidemill_models.learners.linear import LinearLearner, Penalty, SoftmaxLearner
from tidemill_models.learners.packing import PackedEnsemble
from tidemill_models.learners.protocol import Learner
from tidemill_models.sampling.acceptance import Sampler
from tidemill_models.types import Task

NOISE_MULTIPLES = (1.0, 2.0, 3.0, 4.0, 6.0)
"""The thresholds of `model.l1 = "auto"`, in standard deviations of a null feature's gradient sum."""

_LOSSES = {"linear": losses.SQUARED, "poisson": losses.POISSON, "svm": losses.HINGE}


def build_sampler(sampler: SamplerSettings, seed: int) -> Sampler | None:
    if sampler.kind == "none":
        return None
    rate = sampler.c if sampler.kind == "local" else sampler.negatives_per_positive
    return Sampler(sampler.kind, rate, sampler.warm_up, RandomStream.SAMPLER.derive_seed(seed))


def list_penalties(model: ModelSettings) -> list[Penalty | None]:
    """Return the candidate penalties of `model`, weakest first."""
    if model.l1 == "auto":
        return [Penalty(0.0, model.l2, multiple) for multiple in NOISE_MULTIPLES]
    if isinstance(model.l1, list):
        return [Penalty(l1, model.l2) for l1 in sorted(model.l1)]
    return [Penalty(model.l1, model.l2) if model.l1 or model.l2 else None]


def validate_model(model: ModelSettings, sampler: SamplerSettings) -> None:
    """Raise `UsageError` for a setting that `model` would have to ignore."""
    if sampler.kind != "none" and model.task != "binary":
        raise UsageError(
            f"sampler.kind={sampler.kind} needs labels of two classes, and this model's task is {model.task}."
        )
    if model.error_bars != "none" and model.task == "classes":
        raise UsageError(f"model.error_bars={model.error_bars} does not work with softmax.")
    needs_adapter = model.class_ or model.params or model.transforms or model.target in ("classes", "none")
    if needs_adapter and not model.is_adapter:
        raise UsageError(
            "model.class, and the params and targets that go with it, need model.kind=river or sklearn."
        )
    has_own_model = model.is_adapter or model.kind in ("path", "boosted")
    if has_own_model and (model.l1 or model.l2 or model.error_bars != "none"):
        raise UsageError(f"model.l1, model.l2 and model.error_bars do not apply to model.kind={model.kind}.")


def build_pilot(task: Task, settings: Settings) -> Learner:
    """Return the default learner for `task`, which samples rows for an expensive model."""
    if task == "classes":
        return SoftmaxLearner(max_classes=settings.model.max_classes, bits=settings.features.bits)
    return LinearLearner(losses.LOGISTIC if task == "binary" else losses.SQUARED, bits=settings.features.bits)


def build_learner(
    model: ModelSettings, sampler: SamplerSettings, bits: int, seed: int, *, huge_pages: bool = False
) -> Learner:
    """Return a native learner with 2^`bits` slots. `huge_pages` applies only if it has a single table."""
    if model.is_adapter or model.kind in ("path", "boosted"):
        raise UsageError(f"model.kind={model.kind} works only in a run, such as `tidemill replay`.")
    validate_model(model, sampler)
    penalties = list_penalties(model)
    is_ensemble = len(penalties) > 1 or model.error_bars != "none"
    is_packed = is_ensemble and model.task != "classes" and model.kind != "fm"
    is_single_huge_table = huge_pages and not is_ensemble

    def build_linear(penalty: Penalty | None, is_sampled: bool) -> LinearLearner:
        return LinearLearner(
            _LOSSES.get(model.kind, losses.SQUARED if model.task == "number" else losses.LOGISTIC),
            bits=bits,
            penalty=penalty,
            factors=model.factors * (model.kind == "fm"),
            sampler=build_sampler(sampler, seed) if is_sampled else None,
            # Only the start of a packed table is resident, so huge pages cost it little memory.
            huge_pages=is_packed or (is_single_huge_table and is_sampled),
        )

    def build_candidate(penalty: Penalty | None) -> Learner:
        if model.task == "classes":
            return SoftmaxLearner(
                max_classes=model.max_classes, bits=bits, penalty=penalty, huge_pages=is_single_huge_table
            )
        if sampler.kind == "local" and sampler.pilot == "frozen":
            return FrozenPilot(build_linear(penalty, True), build_linear(None, False), sampler.warm_up)
        return build_linear(penalty, True)

    def build_replica() -> Learner:
        candidates = list(map(build_candidate, penalties))
        return candidates[0] if len(candidates) == 1 else PenaltySelector(candidates)

    learner = build_replica()
    if model.error_bars != "none":
        replicas = [learner, *(build_replica() for _ in range(model.replicas))]
        learner = ConfidenceIntervalEnsemble(
            replicas, model.error_bars, RandomStream.REPLICAS.derive_seed(seed)
        )
    return PackedEnsemble(learner, bits) if is_packed else learner
