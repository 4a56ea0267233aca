"""One validated model behind the TOML file, `--set`, the Python API and the settings reference."""

import sys

from pydantic import Field

from tidemill.settings import learning, operations, paths
from tidemill.settings.base import Section

# Pickled estimators of format 1 name each section's class by these module paths.
for _module, _names in (
    (learning, "drift evaluation labels"),
    (paths, "path"),
    (operations, "cluster input kafka monitor serve snapshots"),
):
    sys.modules.update({f"{__name__}.{name}": _module for name in _names.split()})


class Settings(Section):
    """Every setting of a run."""

    data: learning.DataSettings = Field(default_factory=learning.DataSettings)
    input: operations.InputSettings = Field(default_factory=operations.InputSettings)
    features: learning.FeatureSettings = Field(default_factory=learning.FeatureSettings)
    aggregates: learning.AggregateSettings = Field(default_factory=learning.AggregateSettings)
    model: learning.ModelSettings = Field(default_factory=learning.ModelSettings)
    sampler: learning.SamplerSettings = Field(default_factory=learning.SamplerSettings)
    sample: learning.SampleSettings = Field(default_factory=learning.SampleSettings)
    challengers: dict[str, learning.ChallengerSettings] = Field(default_factory=dict)
    labels: learning.LabelSettings = Field(default_factory=learning.LabelSettings)
    engine: learning.EngineSettings = Field(default_factory=learning.EngineSettings)
    snapshots: operations.SnapshotSettings = Field(default_factory=operations.SnapshotSettings)
    kafka: operations.KafkaSettings = Field(default_factory=operations.KafkaSettings)
    evaluation: learning.EvaluationSettings = Field(default_factory=learning.EvaluationSettings)
    drift: learning.DriftSettings = Field(default_factory=learning.DriftSettings)
    log: operations.LogSettings = Field(default_factory=operations.LogSettings)
    monitor: operations.MonitorSettings = Field(default_factory=operations.MonitorSettings)
    serve: operations.ServeSettings = Field(default_factory=operations.ServeSettings)
    path: paths.PathSettings = Field(default_factory=paths.PathSettings)
    components: paths.ComponentSettings = Field(default_factory=paths.ComponentSettings)
    cluster: operations.ClusterSettings = Field(default_factory=operations.ClusterSettings)
