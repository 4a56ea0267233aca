"""A redacted table has the features of the raw one."""

import numpy as np
import pyarrow as pa
import pytest

from tests.compatibility.sensitive_scenario import generate_events
from tests.engine.support import create_batch, flatten_columns, train_engine
from tests.sensitive.support import SENSITIVE_SETTING, find_planted_values
from tidemill.steps import Step
from tidemill_models.features.encoder import Encoder
from tidemill_models.features.options import EncoderOptions
from tidemill_models.features.redaction import redact_column
from tidemill_models.features.sensitive_names import SensitiveNames, get_column_seed
from tidemill_models.features.tables import LIST_TYPE, SPARSE_TYPE

MIXED_VALUES = [
    None,
    "",
    "NA",
    " a ",
    "TRUE",
    "7.0",
    "-0",
    "1e400",
    "0.123456",
    "2024-02-29T23:00",
    "é b c d",
    "?",
]


@pytest.mark.parametrize(
    "column",
    [
        *(pa.array([value, *MIXED_VALUES, value] * 100) for value in ("a", "1 2 3 4")),
        *(pa.array([*[value] * 5, *MIXED_VALUES] * 80) for value in ("83457.21", "a b c d", "1984-03-12")),
        pa.array([1, None, 123_456_789, 2**62] * 400),
        pa.array([0.1, None, np.nan, -np.inf, 1e300, -1e-300] * 300),
        pa.array([None, [], ["0.25", "7", *MIXED_VALUES[:6], "2024-02-29"]] * 500, LIST_TYPE),
        pa.array([None, [], [("NA", 2.5), ("7.0", None), (" a", -1.0)]] * 500, SPARSE_TYPE),
        pa.nulls(1500, pa.string()),
    ],
)
def test_digests_encode_to_the_features_of_the_raw_values(column):
    name = "a[]" if column.type == LIST_TYPE else "a"
    raw_encoder, encoder = (Encoder(EncoderOptions(sensitive=["a"], crosses=[("a", "a")])) for _ in range(2))
    for start in range(0, len(column), 301):
        chunk = column.slice(start, 301)
        redacted = redact_column(chunk, get_column_seed("a"), with_words=encoder.may_be_text(name))
        expected = raw_encoder.encode(pa.record_batch({name: chunk})).rows
        actual = encoder.encode(pa.record_batch({name: redacted})).rows
        for row in range(len(chunk)):
            left, right = (slice(rows.starts[row], rows.ends[row]) for rows in (actual, expected))
            assert actual.feature_hashes[left].tolist() == expected.feature_hashes[right].tolist()
            assert actual.values[left].tolist() == expected.values[right].tolist()
    assert encoder.columns.tobytes() == raw_encoder.columns.tobytes()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, name) for name in ("email", "User.EMAIL", "a.b.email[]", "email_2", "contacts.count")),
        ("contacts.A@x.org", "contacts.(hidden #)"),
        ("User.Contacts.a@x.org.email[]", "user.contacts.(hidden #)[]"),
        ("contacts.work.a@x.org", "contacts.work.(hidden #)"),
        *((name, None) for name in ("emails", "user.no_email", "user")),
    ],
)
def test_names_match_at_any_depth_and_redaction_is_idempotent(name, expected):
    names = SensitiveNames(["email", "contacts"], ["contacts.count", "contacts.work"])
    seed = get_column_seed(name.lower().removesuffix("[]"))
    assert names.is_sensitive(name) == (expected is not None)
    redacted = names.redact_name(name)
    assert redacted == (expected or name).replace("#", f"{seed:08x}")
    assert names.redact_name(redacted) == redacted
    assert get_column_seed(redacted.lower().removesuffix("[]")) == seed


def test_predictions_do_not_depend_on_batch_size_or_on_redaction():
    events = [event | {"label": event.pop("y")} for event in generate_events(0, 1500)]
    table = flatten_columns(pa.RecordBatch.from_struct_array(pa.array(events)))
    settings = SENSITIVE_SETTING, "data.id=id", "data.ignore=time"
    harness = train_engine(table, *settings)
    np.testing.assert_array_equal(
        harness.predictions, train_engine(table, *settings, batch_size=70).predictions
    )
    rounded = [
        None if event["salary"] is None else round(event["salary"] / 2**14) * 2**14 for event in events
    ]
    plain = table.set_column(table.schema.get_field_index("salary"), "salary", pa.array(rounded))
    np.testing.assert_allclose(harness.predictions, train_engine(plain, *settings[1:]).predictions, atol=1e-4)
    redacted = harness.engine.preprocess(Step(events=create_batch(table))).new_events.examples.table
    assert not find_planted_values(str(redacted.to_pydict()))
    np.testing.assert_array_equal(harness.predict(redacted), harness.predict(table))
