import random

import numpy as np
import pytest

from tests.guard_pages import allocate_guarded
from tests.sources.reading import read_files
from tidemill.errors import TidemillError
from tidemill.settings import Settings
from tidemill.sources import sparse
from tidemill.sources.cells import PADDING_BYTES
from tidemill.sources.inference import infer_settings
from tidemill.sources.ranges import RecordRanges
from tidemill.sources.sparse import parse_lines

SPECIAL_COLUMNS = {"label": "label", "weight": "weight", "id": "tag"}


@pytest.mark.parametrize(
    ("line", "special", "features"),
    [
        ("1 | a b:2", {"label": "1"}, [("a", 1), ("b", 2)]),
        (
            "-1 2.5 'first |u a |v a:-1e-1",
            {"label": "-1", "weight": "2.5", "tag": "first"},
            [("u^a", 1), ("v^a", -0.1)],
        ),
        ("+1 1 0 first|u:2 a:3 b| c", {"label": "1", "tag": "first"}, [("u^a", 6), ("u^b", 2), ("c", 1)]),
        ("|u colour:red gap:nan ||v", {}, [("u^colour:red", 1)]),
        ("7|u\ta", {"tag": "7"}, [("u^a", 1)]),
    ],
)
def test_vowpal_wabbit_lines(write_file, line, special, features):
    assert read_files(write_file(line, "a.vw"), data=SPECIAL_COLUMNS).rows == [
        {"weight": "1", **special, "features": features}
    ]


def test_invalid_lines_are_rejected(write_file):
    invalid_lines = ["1 a b", "1 heavy |u a", "1 |u a |v:big b", "1 1 0.5 2 |u a", f"1 |{'n' * 65} a"]
    result = read_files(
        write_file("\n".join(["1 |u a", *invalid_lines, "0 |u b\n"]), "a.vw"), data=SPECIAL_COLUMNS
    )
    assert result.get_column("features") == [[("u^a", 1)], [("u^b", 1)]]
    assert [original for _, _, original in result.rejected] == invalid_lines
    result = read_files(write_file("# comment\n1 3:1 # 4:1\n0 3:x\n0 3\n5:2\n", "a.libsvm"))
    assert result.rows == [{"label": "1", "features": [("3", 1)]}, {"features": [("5", 2)]}]
    assert [line for line, _, _ in result.rejected] == [3, 4]


def test_weight_and_id_columns_default_to_the_weight_and_tag(write_file):
    def get_default_columns(content):
        data = infer_settings([str(write_file(content, "log.txt"))], Settings()).data
        return data.weight, data.id

    assert get_default_columns("1 2 'a |u x\n0 b|u y\n") == ("weight", "tag")
    assert get_default_columns("1 |u x\n0 'b |u y\n") == ("weight", "tag")
    assert get_default_columns("1 |u x\n0 |u y\n") == ("weight", None)
    assert (
        get_default_columns("1 1:2\n")
        == get_default_columns("weight,tag\n1,2\n")
        == get_default_columns("price | label\n1 | 0\n")
        == (None, None)
    )


def test_a_weight_or_tag_is_never_a_feature(write_file):
    assert list(read_files(write_file("1 'a |u x\n", "a.vw")).rows[0]) == ["label", "features"]
    with pytest.raises(TidemillError, match=r"Line 2 .*data\.weight"):
        read_files(write_file("1 |u x\n1 2 |u x\n", "a.vw"))


def test_libsvm_agrees_with_scikit_learn(tmp_path):
    from sklearn.datasets import dump_svmlight_file, load_svmlight_file

    rng, path = np.random.default_rng(0), str(tmp_path / "train")
    values = rng.normal(size=(50, 30)) * 10.0 ** rng.integers(-9, 9, 30) * (rng.random((50, 30)) < 0.3)
    dump_svmlight_file(values, rng.choice([-1, 1], 50), path, query_id=np.arange(50), comment="a note")
    matrix, labels = load_svmlight_file(path, zero_based=True)
    result = read_files(path)
    assert list(map(float, result.get_column("label"))) == labels.tolist()
    expected = [list(zip(map(str, row.indices), row.data, strict=True)) for row in matrix]
    assert result.get_column("features") == expected


def parse_reference_features(line):
    """Reference parser for the features of a Vowpal Wabbit `line`."""
    features = []
    for part in line.split("|")[1:]:
        namespace, *tokens = part.split(" ")
        namespace, _, scale = namespace.partition(":")
        for name, _, value in (token.partition(":") for token in tokens if token):
            features.append(
                (f"{namespace}^{name}" if namespace else name, float(value or 1) * float(scale or 1))
            )
    return features or None


@pytest.mark.parametrize("seed", range(10))
def test_random_lines_agree_with_the_reference_parser(write_file, seed):
    rng = random.Random(seed)
    fragments = [" a", " é:2", "  7:-1.5e3", " |u ", "| ", "|long:0.5 ", " "]
    lines = ["1 | " + "".join(rng.choices(fragments, k=rng.randrange(12))) for _ in range(100)]
    assert read_files(write_file("\n".join(lines), "a.vw")).get_column("features") == list(
        map(parse_reference_features, lines)
    )


@pytest.mark.parametrize("name", ["a.vw", "a.libsvm"])
@pytest.mark.parametrize("seed", range(15))
def test_every_random_line_is_decoded_or_rejected(write_file, name, seed):
    rng = random.Random(seed)
    fragments = [*b"1a|:: '#.e-+\t\x00\xff", "é", "qid:", "n" * 64]
    fragments = [
        fragment.encode() if isinstance(fragment, str) else bytes([fragment]) for fragment in fragments
    ]
    lines = [b"1" + b"".join(rng.choices(fragments, k=rng.randrange(14))) for _ in range(300)]
    lines.append(b"1 |" + b"n" * 64 + b" a" * 5000)
    result = read_files(write_file(b"\n".join(lines), name), data=SPECIAL_COLUMNS)
    assert sorted(result.lines + [line for line, _, _ in result.rejected]) == list(range(1, 302))


@pytest.mark.parametrize("align", ["start", "end"])
@pytest.mark.parametrize("is_vw", [False, True])
def test_kernel_loads_nothing_outside_the_padding(is_vw, align, monkeypatch):
    rng = random.Random(0)
    fragments = [*"1a|||::  '#.e-+", "qid:", "nan", "1e5", "9" * 20, "1 |u "]
    for _ in range(1500):
        line = "".join(rng.choices(fragments, k=rng.randint(1, 8))).encode()
        padded = allocate_guarded(line + b"\n" + b"1" * PADDING_BYTES, align=align)
        padded.flags.writeable = False
        monkeypatch.setattr(
            sparse, "pad_records", lambda records, buffer=padded: (buffer, records.starts, records.ends)
        )
        records = RecordRanges(line, np.array([0]), np.array([len(line)]))
        for column in parse_lines(records, is_vw)[:3]:
            column.validate(full=True)
