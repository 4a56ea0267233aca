import io
import json
import typing

import pytest

from tests.runtime.support import create_header
from tidemill import positions
from tidemill.store import archive

KAFKA_POSITION = positions.KafkaPosition(
    prefix="clicks",
    topics={
        "events": positions.TopicOffsets(topic="clicks", id="a", offsets={0: 5, 11: 7}),
        "labels": positions.TopicOffsets(topic="purchases", id="b", offsets={0: 2}),
    },
    step=3,
    journal_offset=4,
    published={0: 1},
    learned={11: 6},
    gap_count=8,
    lost_count=9,
)
POSITIONS = [
    positions.ReplayPosition(source={"files": [["a.csv", 10]]}, sinks={"predictions": 3, "rejected": 40}),
    positions.ShardedReplayPosition(
        inputs=[{"offset": 1}, None],
        generation=2,
        snapshots=["a.zip", "b.zip"],
        checkpoint_count=3,
        incidents={"open": []},
        rejected_bytes=4,
        merge_count=5,
    ),
    positions.ReplayShardPosition(),
    positions.PathPosition(inputs=[["/data/a.csv", [1, 2]], ["/runs/a", "a.zip"]]),
    KAFKA_POSITION,
    positions.ShardedKafkaPosition(
        combined=KAFKA_POSITION,
        generation=1,
        shard_count=2,
        starts=[KAFKA_POSITION, KAFKA_POSITION.model_copy(update={"prefix": "shard"})],
        incident_bytes=[30, 40],
        incidents={"open": []},
        merge_count=5,
    ),
]


def test_examples_set_every_field_of_every_position_type():
    assert set(map(type, POSITIONS)) == set(typing.get_args(positions.Position))
    for position in POSITIONS:
        assert position.model_fields_set == set(type(position).model_fields)


@pytest.mark.parametrize("position", [None, *POSITIONS], ids=lambda position: type(position).__name__)
def test_position_round_trips_through_json_and_a_snapshot_header(position):
    assert positions.parse_position(json.loads(json.dumps(positions.dump_position(position)))) == position
    file, header = io.BytesIO(), create_header(position=position, parent_position=position)
    archive.write_archive(file, header, {})
    assert archive.read_header(file, header.name) == header
