"""The settings of regularisation paths and sparse components."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tidemill.settings.base import Section


def _split_penalties(value: Any) -> Any:
    return (
        value.split(",") if isinstance(value, str) else [value] if isinstance(value, int | float) else value
    )


Penalties = Annotated[
    list[Annotated[float, Field(ge=0)]],
    Field(min_length=1, max_length=1000),
    BeforeValidator(_split_penalties),
]


class PathSettings(Section):
    """Regularisation paths."""

    terms: Literal["linear", "groups", "additive", "interactions", "subsets"] = "linear"
    """What is selected: features, whole columns, lines and curves, columns and pairs, or best subsets."""
    alpha: float = Field(default=1.0, ge=0, le=1)
    """The elastic-net mix: 1 is the lasso and 0 is ridge."""
    lambdas: Penalties | None = None
    """The penalties, on glmnet's scale. By default they fall from the smallest that zeroes every slope."""
    count: int = Field(default=100, ge=1, le=1000)
    """The number of default penalties, or the maximum size of a subset."""
    smallest_ratio: float | None = Field(default=None, gt=0, lt=1)
    """The ratio of the last default penalty to the first: 0.0001, or more where that would only fit noise."""
    folds: int = Field(default=10, ge=0, le=100)
    """The folds of the cross-validation. Under 2 there is none, and the last penalty is chosen."""
    choose: Literal["minimum", "one-se", "aic", "bic"] = "minimum"
    """The model to keep: minimum CV deviance, the simplest within one standard error, or by AIC or BIC."""
    parts: int | None = Field(default=None, ge=2, le=100)
    """If set, fit this many disjoint parts of the rows and average them, which gives standard errors."""
    combine: Literal["mean", "consensus"] = "mean"
    """How the parts' coefficients are combined: with equal weights, or weighted by their precisions."""
    bootstrap: int = Field(default=0, ge=0, le=1000)
    """The number of little bootstraps, each on its own subset of the rows. They give standard errors."""
    resamples: int = Field(default=25, ge=2, le=1000)
    """The number of refits in each little bootstrap."""
    max_cells: int = Field(default=20_000_000, ge=1000)
    """The maximum number of values in memory. Longer data is summarised exactly if possible, or sampled."""
    c: float = Field(default=20.0, gt=0)
    """A sample keeps a row with probability at most c times the pilot's error."""
    max_nonzeros: int = Field(default=200_000, ge=1)
    """The default penalties end at a model with this many coefficients."""
    max_interactions: int = Field(default=20, ge=1)
    """The default penalties end at a model with this many pairs."""
    tolerance: float | None = Field(default=None, ge=1e-16, le=1e-2)
    """As glmnet's `thresh`. By default 1e-13, or 1e-7 for folds and for long paths on large data."""

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        if self.parts and (self.bootstrap or self.terms == "subsets"):
            raise ValueError("path.parts cannot be combined with path.bootstrap or path.terms=subsets")
        if (self.bootstrap or self.combine == "consensus") and self.terms not in ("linear", "groups"):
            name = "path.bootstrap" if self.bootstrap else "path.combine=consensus"
            raise ValueError(f"{name} needs path.terms=linear or groups, not {self.terms}")
        if self.combine == "consensus" and not self.parts:
            raise ValueError("path.combine=consensus needs path.parts")
        if self.terms == "subsets" and self.lambdas is not None:
            raise ValueError("path.terms=subsets has no penalty, so it takes no path.lambdas")
        if self.choose in ("aic", "bic") and self.alpha == 0:
            raise ValueError(f"path.choose={self.choose} counts non-zeros, so it needs path.alpha above 0")
        return self


class ComponentSettings(Section):
    """Sparse principal components and multiple correspondence analysis."""

    count: int = Field(default=2, ge=1, le=100)
    """The number of components."""
    penalty: float = Field(default=0.3, ge=0, lt=1)
    """A component omits each column whose correlation with its score is below this. 0 keeps every column."""
    standardise: bool = True
    """Whether each numeric column is scaled to unit variance."""
