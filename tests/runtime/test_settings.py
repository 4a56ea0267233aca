from pathlib import Path

import pytest

from tidemill.errors import UsageError
from tidemill.settings.loading import iterate_fields, load_settings
from tidemill.settings.reference import format_reference


def test_later_sources_override_earlier_ones(tmp_path):
    config = tmp_path / "tidemill.toml"
    config.write_text('\ufeff[data]\nlabel = "a"\nid = "a"\ntime = "a"\n')
    data = load_settings(config, ["data.label=b", "data.id=b"], {"data.label": "c", "data.time": None}).data
    assert (data.label, data.id, data.time) == ("c", "b", "a")


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("data.id=2024", "2024"),
        ("data.id=true", "true"),
        ("data.id=a=b", "a=b"),
        ("data.ignore=7", ["7"]),
        ("data.ignore=a, b", ["a", "b"]),
        ('data.ignore=["a", "b"]', ["a", "b"]),
        ('features.crosses=[["a", "b"]]', [("a", "b")]),
        ("engine.snapshot_every=500", 500),
        ("engine.snapshot_every=5m", "5m"),
        ("model.l1=1e-3", 0.001),
        ("model.params.depth=3", {"depth": 3}),
        ("kafka.options.sasl.username=ada", {"sasl.username": "ada"}),
    ],
)
def test_value_is_toml_or_a_bare_word(assignment, expected):
    section, key = assignment.partition("=")[0].split(".")[:2]
    assert getattr(getattr(load_settings(None, [assignment]), section), key) == expected


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("modle.kind=linear", "no setting modle.kind. Did you mean 'model.kind'"),
        ("bits=3", "Did you mean 'features.bits'"),
        ("features.bits=99", "features.bits: should be less than or equal to 28"),
        ("model.l1=-1", "Wrong value for model.l1: "),
        ("engine.snapshot_every=soon", "duration with a unit"),
        ("model.l1", "section.key=value"),
    ],
)
def test_error_names_the_invalid_setting(assignment, message):
    with pytest.raises(UsageError, match=message):
        load_settings(None, [assignment])


@pytest.mark.parametrize("assignment", ["kafka.option.password=hunter2", "features.bits=hunter2", "hunter2"])
def test_no_error_message_quotes_a_value(assignment):
    with pytest.raises(UsageError) as caught:
        load_settings(None, [assignment])
    assert "hunter2" not in str(caught.value)


def test_missing_or_invalid_config_is_a_usage_error(tmp_path):
    config = tmp_path / "tidemill.toml"
    with pytest.raises(UsageError, match="Cannot read"):
        load_settings(config)
    config.write_text("[data\n")
    with pytest.raises(UsageError, match=r"not valid TOML.*line 1"):
        load_settings(config)


def test_every_setting_has_a_description():
    assert [
        key for key, section, name in iterate_fields() if not section.model_fields[name].description
    ] == []


def test_reference_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "settings.md"
    assert page.read_text() == format_reference(), (
        "Run python -m tidemill.settings.reference > docs/settings.md"
    )
