import csv
import io
import random

import pytest

from tests.sources.reading import read_files
from tidemill.errors import TidemillError
from tidemill.sources.normalization import ColumnRule

CANONICAL = (
    "when,price,city,label\n2024-01-31,1234.5,New York,1\n2024-02-01,-0.25,Paris,0\n2024-02-13,12000,Rome,0\n"
)
EXPECTED = list(csv.DictReader(io.StringIO(CANONICAL)))
HEADER, BODY = CANONICAL.split("\n", 1)
SEMICOLONS = CANONICAL.replace(",", ";")


def replace_dates(*dates):
    return (
        CANONICAL.replace("2024-01-31", dates[0])
        .replace("2024-02-01", dates[1])
        .replace("2024-02-13", dates[2])
    )


VARIANTS = {
    "tabs": CANONICAL.replace(",", "\t"),
    "pipes": CANONICAL.replace(",", "|"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1234", "1.234").replace("12000", "12.000"),
    "thousands spaces": SEMICOLONS.replace(".", ",").replace("1234", "1\u00a0234"),
    "thousands commas": CANONICAL.replace("1234.5", '"1,234.5"').replace("12000", '"12,000"'),
    "currency": CANONICAL.replace("1234.5", "$1234.5").replace("-0.25", "($0.25)"),
    "typographic minus": CANONICAL.replace("-0.25", "\u22120.25"),
    "byte-order mark": "\ufeff" + CANONICAL,
    "UTF-16": CANONICAL.replace(",", "\t").encode("utf-16"),
    "CRLF": CANONICAL.replace("\n", "\r\n"),
    "CR": CANONICAL.replace("\n", "\r"),
    "no final newline": CANONICAL.strip(),
    "blank rows": "\n" + CANONICAL.replace("\n", "\n\n  \n,,,\n"),
    "title": "Sales, first quarter\n\n" + CANONICAL,
    "title from a spreadsheet": "Sales,,,\nExported,2024-03-01,,\n,,,\n" + CANONICAL,
    "declared delimiter": "sep=;\n" + SEMICOLONS,
    "padded header": " when , price,city ,label \n" + BODY,
    "delimiter ends each line": CANONICAL.replace("\n", ",\n"),
    "delimiter ends the header": f"{HEADER},\n{BODY}",
    "delimiter ends the rows": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "all quoted": '"' + CANONICAL.strip().replace(",", '","').replace("\n", '"\n"') + '"\n',
    "padded quotes": '"' + CANONICAL.strip().replace(",", '", "').replace("\n", '"\n"') + '"\n',
    "day first": replace_dates("31/01/2024", "01/02/2024", "13/02/2024"),
    "month first": replace_dates("1/31/24", "2/1/24", "2/13/24"),
    "dotted dates": replace_dates("31.01.2024", "1.2.2024", "13.02.2024"),
    "year first": replace_dates("2024/01/31", "2024/2/1", "2024/02/13"),
    "named months": replace_dates("31 Jan 2024", '"February 1, 2024"', "13-Feb-24"),
}


@pytest.mark.parametrize("label", ["label", None])
@pytest.mark.parametrize("variant", VARIANTS)
def test_format_variants_decode_to_the_canonical_rows(write_file, variant, label):
    result = read_files(write_file(VARIANTS[variant]), data={"label": label})
    assert (result.rows, result.rejected) == (EXPECTED, [])


def test_times_of_day_are_normalized_to_iso_8601(write_file):
    path = write_file("at,x\n1/31/2024 12:05 AM,1\n1/31/2024 9:05:07.5 pm,1\n31/Jan/2024:13:55:36 -0700,1\n")
    assert read_files(path).get_column("at") == [
        "2024-01-31T00:05",
        "2024-01-31T21:05:07.5",
        "2024-01-31T13:55:36-0700",
    ]


@pytest.mark.parametrize(
    ("content", "message", "setting", "value"),
    [
        ("x;y\n7;a\n1,234;b\n", "Line 3 .* '1,234' .*input.decimal", {"decimal": "comma"}, "1.234"),
        ("x;y\n7;a\n1,234;b\n", "Line 3 .* '1,234' .*input.decimal", {"decimal": "point"}, "1234"),
        (
            "x,y\n01/01/2024,a\n01/02/2024,b\n",
            "Line 3 .* '01/02/2024' .*input.date_order",
            {"date_order": "day-first"},
            "2024-02-01",
        ),
    ],
)
def test_ambiguous_value_raises_unless_a_setting_resolves_it(write_file, content, message, setting, value):
    with pytest.raises(TidemillError, match=message):
        read_files(write_file(content))
    assert read_files(write_file(content), input=setting).get_column("x")[1] == value


def test_ambiguous_sensitive_value_is_omitted_from_the_error(write_file):
    with pytest.raises(TidemillError, match=r"input\.date_order") as raised:
        read_files(write_file("born,y\n01/02/1990,a\n"), data={"sensitive": ["Born"]})
    assert "1990" not in str(raised.value)


def test_date_order_is_inferred_from_rows_after_the_sample(write_file):
    path = write_file("day,y\n" + "01/02/2024,1\n" * 3000 + "13/02/2024,1\n")
    assert read_files(path).get_column("day")[0] == "2024-02-01"


@pytest.mark.parametrize("size", [50, 4096, 2**22])
def test_normalization_after_the_sample_is_independent_of_block_size(write_file, set_block_size, size):
    set_block_size(size)
    path = write_file("x;y\n" + "1;a\n" * 1100 + "2,5;1,5\nn/a;b\n1.234,5;c\n")
    assert read_files(path).rows[-3:] == [
        {"x": "2.5", "y": "1,5"},
        {"x": "n/a", "y": "b"},
        {"x": "1234.5", "y": "c"},
    ]


def test_id_and_categorical_columns_are_not_normalized(write_file):
    path = write_file("id;code;x\n1,5;01/02/2024;2,5\n")
    rows = read_files(path, data={"id": "ID", "categorical": ["code"]}).rows
    assert rows == [{"id": "1,5", "code": "01/02/2024", "x": "2.5"}]


def test_headerless_file_keeps_its_first_row(write_file):
    path = write_file(BODY)
    assert read_files(path, data={"label": "column4"}).get_column("column4") == ["1", "0", "0"]
    assert read_files(path, data={"label": "label"}, input={"columns": HEADER}).rows == EXPECTED
    with pytest.raises(TidemillError, match=r"no header.*input\.columns"):
        read_files(path, data={"label": "label"})


def test_header_line_overrides_detection(write_file):
    assert read_files(write_file("a,b\nc,d\n"), input={"header_line": 0}).get_column("column1") == ["a", "c"]
    assert read_files(write_file("x,y\n2019,2020\n1,2\n"), input={"header_line": 2}).rows == [
        {"2019": "1", "2020": "2"}
    ]


def test_numeric_column_names_are_detected_as_a_header(write_file):
    assert read_files(write_file("0,1,2\n5,6,7\n")).rows == [{"0": "5", "1": "6", "2": "7"}]
    assert read_files(write_file("2019,label\n5,1\n")).rows == [{"2019": "5", "label": "1"}]


def test_final_totals_row_is_rejected(write_file):
    result = read_files(write_file("shop,sales\nnorth,1\nwest,2\nTotal,3\n"))
    assert (result.get_column("sales"), result.rejected) == (
        ["1", "2"],
        [(4, "is a row of totals", "Total,3")],
    )
    assert read_files(write_file("brand,sales\nTotal,1\nShell,2\nTotal,3\n")).get_column("sales") == [
        "1",
        "2",
        "3",
    ]


def test_only_fallback_cells_are_normalized_in_python(write_file, monkeypatch):
    calls, original = [], ColumnRule.normalize_cell
    monkeypatch.setattr(
        ColumnRule, "normalize_cell", lambda rule, cell: calls.append(cell) or original(rule, cell)
    )
    prices = read_files(
        write_file("x;y\n" + "".join(f"{n},5;a\n" for n in range(500)) + "NA;b\n")
    ).get_column("x")
    assert (prices[-2:], calls) == (["499.5", "NA"], ["NA"])


def test_duplicate_column_names_are_made_unique(write_file):
    assert list(read_files(write_file("x,X,x_2,,y\n1,2,3,4,5\n")).rows[0]) == [
        "x",
        "X_3",
        "x_2",
        "column4",
        "y",
    ]


def test_malformed_records_are_rejected_without_affecting_adjacent_records(write_file):
    path = write_file(b'a,b\n1,x\n2\n3,"two\nlines"\n4,\xff\xfe\n5,"open\n6,y\n7,"z"\na,b\n8,p,q\n9,w\n10')
    result = read_files(path)
    assert result.get_column("a") == ["1", "3", "6", "7", "9"]
    assert result.lines == [2, 4, 8, 9, 12]
    assert [(line, reason.split(";")[0], original) for line, reason, original in result.rejected] == [
        (3, "expected 2 fields but found 1", "2"),
        (6, "not UTF-8 text", r"4,\xff\xfe"),
        (7, "a quote is not closed", '5,"open'),
        (10, "repeats the header", "a,b"),
        (11, "expected 2 fields but found 3", "8,p,q"),
        (13, "expected 2 fields but found 1", "10"),
    ]
    assert "cut off" in result.rejected[-1][1]


@pytest.mark.parametrize(
    ("first_row", "is_units"),
    [
        ("EUR;;-", True),
        ("(€);name;0/1?", True),
        ("EUR;north;", False),
        ("NA;east;NA", False),
        ("x;east;1", False),
    ],
)
def test_a_row_of_units_under_the_header_is_rejected(write_file, first_row, is_units):
    result = read_files(write_file(f"price;shop;y\n{first_row}\n1,5;north;1\n2,25;south;0\n3,5;west;1\n"))
    assert result.rejected == [(2, "is a row of units", first_row)] * is_units
    assert len(result.rows) == 4 - is_units


def test_encoding_and_quote_settings_are_applied(write_file):
    cp1252_path = write_file("ville,é\nNîmes,1\n".encode("cp1252"))
    with pytest.raises(TidemillError, match=r"input\.encoding"):
        read_files(cp1252_path)
    assert read_files(cp1252_path, input={"encoding": "cp1252"}).rows == [{"ville": "Nîmes", "é": "1"}]
    assert read_files(write_file('a\tb\n"x\t1\n'), input={"quote": "none"}).get_column("a") == ['"x']
    assert read_files(write_file("a b\n'x y' 1\n"), input={"quote": "single", "delimiter": " "}).get_column(
        "a"
    ) == ["x y"]


@pytest.mark.parametrize("seed", range(30))
def test_csv_module_output_round_trips(write_file, set_block_size, seed):
    rng = random.Random(seed)
    set_block_size(rng.choice([16, 200, 2**22]))
    tokens = ["a", "é", '"', ",", "\n", " ", ";", "\t", "b c"]
    rows = [
        {name: "x" + "".join(rng.choices(tokens, k=rng.randrange(4))) for name in "pqr"} for _ in range(40)
    ]
    output = io.StringIO()
    dialect = {"delimiter": rng.choice(",;\t"), "quoting": rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])}
    writer = csv.DictWriter(output, list("pqr"), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    result = read_files(write_file(output.getvalue()))
    assert (result.rows, result.rejected) == (rows, [])


@pytest.mark.parametrize("seed", range(60))
def test_random_bytes_decode_identically_for_any_block_size(write_file, set_block_size, seed):
    rng = random.Random(seed)
    tokens = [
        b"a",
        b"1",
        b",",
        b",",
        b'"',
        b'""',
        b"\n",
        b"\n",
        b"\r\n",
        b"\r",
        b" ",
        b"\xff",
        b"\0",
        b"\xef\xbb\xbf",
    ]
    head = rng.choice([b"p,q\n", b"p, q\n" + b'x, "y"\n' * 40])
    path = write_file(head + b"".join(rng.choices(tokens, k=300)))
    settings = {"input": {"delimiter": ",", "header_line": 1, "decimal": "point", "max_record_bytes": 64}}
    expected = read_files(path, **settings)
    set_block_size(rng.randrange(1, 60))
    actual = read_files(path, engine={"batch_size": 3}, **settings)
    assert (actual.rows, actual.lines, actual.rejected) == (expected.rows, expected.lines, expected.rejected)
    assert len(set(expected.lines) | {line for line, _, _ in expected.rejected}) == sum(expected.counts) > 0


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("1'234.5", "1234.5"),
        ("12,34,567.5", "1234567.5"),
        ("1 234,50", "1234.50"),
        ("1,5e3", "1.5e3"),
        ("1.2.3", "1.2.3"),
    ],
)
def test_normalization_changes_only_separators(write_file, cell, expected):
    assert read_files(write_file(f"x;y\n{cell};a\n"), input={"header_line": 1}).get_column("x") == [expected]
