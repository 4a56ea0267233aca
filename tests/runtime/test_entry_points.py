"""The CLI and the Python API give equal results for every input format, with and without workers."""

import pytest
from typer.testing import CliRunner

import tidemill
from tests.runtime.support import create_settings, generate_events, read_outputs
from tidemill.cli.app import app

ROW_COUNT, WORKER_COUNT = 300, 2
SETTINGS = {"features.bits": 10}


def write_libsvm(frame, path):
    path.write_text("".join(f"{row.y} 1:{row.x}\n" for row in frame.itertuples()))


def write_vowpal_wabbit(frame, path):
    lines = (f"{2 * row.y - 1} 2 'e{row.Index}|n x:{row.x} {row.site}\n" for row in frame.itertuples())
    path.write_text("".join(lines))


WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "tsv": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "json": lambda frame, path: frame.to_json(path, orient="records"),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "libsvm": write_libsvm,
    "vw": write_vowpal_wabbit,
}


@pytest.fixture(scope="module")
def worker_count(request):
    """The value of `workers`. All replays with workers share one private Ray instance."""
    if request.param is None:
        yield None
        return
    pytest.importorskip("ray")
    from tidemill.cluster.actors import connect_to_ray

    with connect_to_ray(create_settings(), request.param):
        yield request.param


# Workers split a file by bytes or by rows, and libsvm names its own label.
@pytest.mark.parametrize(
    ("suffix", "worker_count"),
    [*((suffix, None) for suffix in WRITERS), ("parquet", WORKER_COUNT), ("libsvm", WORKER_COUNT)],
    indirect=["worker_count"],
)
def test_cli_and_api_give_equal_predictions_and_summaries(suffix, worker_count, tmp_path):
    WRITERS[suffix](generate_events(ROW_COUNT), event_path := tmp_path / f"events.{suffix}")
    label = None if suffix in ("libsvm", "vw") else "y"  # These formats define their own label column.

    arguments = ["replay", str(event_path), f"--out={tmp_path / 'cli'}"]
    arguments += [f"--set={key}={value}" for key, value in SETTINGS.items()]
    arguments += [f"--label={label}"] if label else []
    arguments += [f"--workers={worker_count}"] if worker_count else []
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    summary = tidemill.replay(
        event_path, out=tmp_path / "api", label=label, settings=SETTINGS, workers=worker_count
    )

    expected = read_outputs(tmp_path / "cli")
    assert len(expected["predictions"].splitlines()) == 1 + ROW_COUNT
    assert read_outputs(tmp_path / "api") == expected
    assert summary == expected["summary"]
    assert (summary["learned"], summary.get("workers")) == (ROW_COUNT, worker_count)
