"""Null markers, labels, dates, indices and dialects."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import tidemill
from tests.exports.support import generate_orders
from tidemill.errors import TidemillError, UsageError
from tidemill.monitor.findings import list_findings
from tidemill_models.features.parsing import PLACEHOLDERS, read_column
from tidemill_models.features.tables import flatten_table

MARKERS = ["\\N", "None", "#N/A", "#DIV/0!", "<NA>", "?", "-", "(null)", "NaT"]
SOFTMAX = {"model.kind": "softmax"}


def test_the_kernel_recognizes_exactly_the_placeholders():
    texts = [*(text.upper() for text in PLACEHOLDERS), "no", "nile", "---", "#", "north", "missed"]
    missing_mask = read_column(pa.array(texts), with_placeholders=True)[1]
    assert missing_mask.tolist() == [text.lower() in PLACEHOLDERS for text in texts]


def test_null_markers_are_missing_numbers(replayer):
    orders = generate_orders(3000)
    mask = np.random.default_rng(1).random(len(orders)) < 0.7
    marked = orders.assign(amount=orders.amount.astype(str).mask(mask, np.resize(MARKERS, len(orders))))
    summary = replayer.replay_content("marked.csv", marked)
    replayer.assert_same_as(summary, orders.assign(amount=orders.amount.mask(mask)))
    assert summary["column_kinds"] == {"amount": "number", "shop": "category"} and "misfits" not in summary


@pytest.mark.parametrize("names", [("0", "1"), ("stayed", "churned")])
def test_null_markers_are_missing_labels(replayer, orders, names):
    labels = orders.y.map(dict(enumerate(names))).mask(orders.index < 100, "\\N")
    settings = {"data.positive": "churned"} if "churned" in names else {}
    summary = replayer.replay_content("marked.csv", orders.assign(y=labels), settings)
    replayer.assert_same_as(summary, orders.assign(y=orders.y.mask(orders.index < 100)))


@pytest.mark.parametrize("batch_size", [64, 8192])
def test_a_placeholder_word_never_decides_the_type(replayer, batch_size):
    orders = generate_orders(3000)
    orders["amount"] = orders.amount.astype(str).mask(orders.index < 1500, "pending")
    summary = replayer.replay_content("late.csv", orders, {"engine.batch_size": batch_size})
    assert summary["column_kinds"]["amount"] == "number"
    replayer.assert_same_as(summary, orders)


def test_data_numeric_forces_the_type_and_mismatches_are_reported(replayer, orders):
    orders["amount"] = orders.amount.astype(str).mask(orders.index < 300, "code" + orders.index.astype(str))
    summary = replayer.replay_content("mixed.csv", orders, {"data.numeric": "amount"})
    assert summary["column_kinds"]["amount"] == "number" and "'amount' (300)" in list_findings(summary)[0]


def test_null_values_replace_the_default_list_in_every_interface(replayer, orders):
    marked = orders.assign(
        amount=orders.amount.mask(orders.index % 3 == 0, -999), shop=orders.shop.replace("north", "NA")
    )
    marked.loc[::5, "shop"] = "unknown"
    summary = replayer.replay_content("marked.csv", marked, {"input.null_values": "-999,unknown"})
    model = tidemill.load(replayer.output_directory)
    clean = orders.assign(
        amount=orders.amount.mask(orders.index % 3 == 0), shop=orders.shop.mask(orders.index % 5 == 0)
    )
    replayer.assert_same_as(summary, clean)
    expected = tidemill.load(replayer.output_directory).predict(clean)
    for events in (marked, marked.to_dict("records")):
        np.testing.assert_allclose(model.predict(events), expected, atol=1e-7)


def test_classes_that_look_special_are_learned_or_reported(replayer, orders):
    orders["y"] = np.resize(["play", "skip", "NA", "\\N"], len(orders))
    summary = replayer.replay_content("actions.csv", orders, SOFTMAX)
    assert (summary["classes"], summary["learned"]) == (["play", "skip"], 200)
    assert "'NA' (100). If one is a class" in list_findings(summary)[0]
    summary = replayer.replay_content("actions.csv", orders, SOFTMAX | {"input.null_values": ["\\N"]})
    assert (summary["classes"], summary["learned"]) == (["play", "skip", "NA"], 300)
    assert replayer.replay_content("actions.csv", orders, {"data.positive": "NA"})["positive"]["count"] == 100


def test_an_absent_positive_label_fails_and_a_second_spelling_is_reported(replayer, orders):
    orders["y"] = orders.y.map({0: " <=50K.", 1: " >50K."})
    with pytest.raises(TidemillError, match=r"no label is. The labels are .*'>50K\.'"):
        replayer.replay_content("income.csv", orders, {"data.positive": ">50K"})
    orders.loc[:200, "y"] = orders.y.str.rstrip(".")
    summary = replayer.replay_content("income.csv", orders, {"data.positive": ">50K"})
    assert any("'>50K.'" in finding for finding in list_findings(summary))


@pytest.mark.parametrize(
    "options", [{}, {"index_label": "Unnamed: 0"}, {"index_label": False, "quoting": 1, "sep": " "}]
)
def test_an_index_or_row_names_are_not_learned(replayer, orders, options):
    orders.index = np.argsort(np.argsort(orders.y.to_numpy(), kind="stable"))  # It leaks the label.
    replayer.assert_same_as(replayer.replay_content("indexed.csv", orders.to_csv(**options)), orders)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_locale_dates_mean_the_same_in_files_and_requests(replayer, orders, suffix):
    times = pd.date_range("2024-03-01", periods=len(orders), freq="7h")
    local, iso = (
        orders.assign(when=times.strftime(pattern)) for pattern in ("%d/%m/%Y %H:%M", "%Y-%m-%d %H:%M")
    )
    summary = replayer.replay_content(f"local.{suffix}", local)
    model = tidemill.load(replayer.output_directory)
    np.testing.assert_array_equal(model.predict(local.to_dict("records")), model.predict(iso))
    replayer.assert_same_as(summary, iso)


@pytest.mark.parametrize("time_format", ["%y%m%d%H", "%Y%m%d%H%M%S", "serial"])
def test_compact_times_are_refused_until_their_format_is_set(replayer, orders, time_format):
    times = pd.date_range("2024-03-01", periods=len(orders), freq="h")
    serials = (times - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)
    events = orders.assign(
        id=orders.index, t=serials if time_format == "serial" else times.strftime(time_format)
    )
    labels = replayer.write_file("labels.csv", events[events.y == 1][["id", "t", "y"]])
    settings = {"data.id": "id", "data.time": "t", "labels.window": "1h", "labels.default": 0}
    with pytest.raises(UsageError, match=f"data.time_format=.*{time_format}"):
        replayer.replay_content("events.csv", events, settings, labels=labels)
    replayer.replay_content("events.csv", events, settings | {"data.time_format": time_format}, labels=labels)
    outcomes = pd.read_parquet(replayer.output_directory / "outcomes")
    assert len(outcomes) > 390 and (outcomes.time.dt.tz_localize(None) == times[: len(outcomes)]).all()
    assert (outcomes.label == orders.y[: len(outcomes)]).all()


@pytest.mark.parametrize("delimiter", ["\x01", "::", "^", "¦", " "])
def test_any_delimiter_is_detected(replayer, orders, delimiter):
    text = orders.to_csv(index=False).replace(",", delimiter).replace("north", f'"no{delimiter}rth"')
    summary = replayer.replay_content("000000_0", text, {"data.keep": "shop"})
    assert set(summary["table"]["shop"].to_pylist()) == {f"no{delimiter}rth", "south"}
    replayer.assert_same_as(summary, orders)


def test_backslash_escapes_are_detected_or_named(replayer):
    text = 'title,amount,y\n"TV 55\\" wall, black",1,0\n"C:\\\\",\\N,1\n"a\\"\nb\\"",3,1\n'
    summary = replayer.replay_content("spark.csv", text, {"data.keep": "title,amount"})
    assert summary["table"]["title"].to_pylist() == ['TV 55" wall, black', "C:\\", 'a"\nb"']
    assert summary["table"]["amount"].to_pylist() == ["1", "\\N", "3"]
    summary = replayer.replay_content("spark.csv", text, {"input.escape": "none"})
    assert any("input.escape=backslash" in reason for reason in summary["rejected_by_reason"])


def test_concatenated_json_objects_are_read(replayer, orders):
    text = orders.to_json(orient="records", lines=True).replace("\n", "")
    replayer.assert_same_as(replayer.replay_content("firehose.json", text), orders)


def test_vowpal_wabbit_word_labels_initial_predictions_and_anonymous_features(replayer):
    summary = replayer.replay_content("pets.dat", "cat | purr\ndog | bark\n" * 20, SOFTMAX, label=None)
    assert (summary["learned"], summary["classes"]) == (40, ["cat", "dog"])
    values = " ".join(f":{index / 16}" for index in range(1, 13))
    summary = replayer.replay_content(
        "a.vw", f"1 2 0.3 'a|d {values} |e :1\n-1 1 -0.3 'b|d :0.5\n" * 20, label=None
    )
    features = {entry["feature"] for entry in tidemill.load(replayer.output_directory).heaviest(50)}
    assert summary["learned"] == 40 and summary["column_kinds"]["initial_prediction"] == "number"
    assert {*(f"features:d^{index}" for index in range(12)), "features:e^0"} <= features


def test_a_binary_cell_does_not_depend_on_its_batch():
    table = flatten_table(pa.record_batch({"token": [b"plain", b"\xff\x00", None]}))
    assert table["token"].to_pylist() == ["plain", "ff00", None]


@pytest.mark.parametrize(
    ("suffix", "integer_type"), [("parquet", pa.int64()), ("csv", pa.string()), ("jsonl", pa.string())]
)
def test_kept_columns_keep_their_types(replayer, orders, suffix, integer_type):
    settings = {"data.keep": "amount,shop,y", "engine.batch_size": 7}
    table = replayer.replay_content(f"orders.{suffix}", orders, settings)["table"].select(
        ["amount", "shop", "y"]
    )
    assert table.schema.types == [pa.float64(), pa.string(), integer_type]
    assert table["amount"].to_pylist() == orders.amount.tolist()
