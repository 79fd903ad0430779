"""The point clouds of a ROS 1 or ROS 2 bag, or of an MCAP file, through `rosbags`."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import UserError, needing, reading, require_at_most, some
from recipes.io.records import Cloud, time_field

BAG_SUFFIXES = (".bag", ".mcap", ".db3")
MESSAGE = "sensor_msgs/msg/PointCloud2"
TYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8"), 1))
"""By PointField's numbers."""


def is_bag(path: Path) -> bool:
    return (path / "metadata.yaml").is_file() if path.is_dir() else path.suffix.lower() in BAG_SUFFIXES


class Bag:
    """One topic of it. The message types that a bag defines are never used, as `rosbags` would compile them."""

    def __init__(self, path: Path, topic: str | None, max_points: int) -> None:
        self.path = path
        self.max_points = max_points
        self.files = tuple(sorted(filter(Path.is_file, path.iterdir()))) if path.is_dir() else (path,)
        with self._opened() as (reader, _):
            topics = sorted({x.topic for x in reader.connections if x.msgtype == MESSAGE})
            others = sorted({f"{x.topic} ({x.msgtype})" for x in reader.connections})
        if not topics:
            raise UserError(f"{path} has no PointCloud2 topic, only {some(others)}. Record the driver's point clouds.")
        if len(chosen := [x for x in topics if topic is None or x.strip("/") == topic.strip("/")]) != 1:
            raise UserError(f"{path} has clouds on {some(topics, 20)}. Choose one with --set topic=NAME.")
        self.topic = chosen[0]
        times = [(time, x.header.stamp.sec * 10**9 + x.header.stamp.nanosec) for time, x in self._messages(None)]
        self._recorded, stamps = np.array(times, np.int64).reshape(-1, 2).T
        self.stamps = stamps if (np.diff(stamps) > 0).all() else self._recorded
        """Nanoseconds: the sensor's own, if they rise; else those of recording."""

    def clouds(self, start: int) -> Iterator[Cloud]:
        """From the message of this number on."""
        first = int(self._recorded[start])
        for _, message in islice(self._messages(first), int((self._recorded[:start] == first).sum()), None):
            with reading(self.files[0], f"point clouds on {self.topic}"):
                cloud = _cloud_of(message, self.max_points)
            yield cloud

    def _messages(self, start: int | None) -> Iterator[tuple[int, Any]]:
        with self._opened() as (reader, deserialize):
            connections = [x for x in reader.connections if (x.topic, x.msgtype) == (self.topic, MESSAGE)]
            for _, time, content in reader.messages(connections, start):
                yield time, deserialize(content, MESSAGE)

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        with needing("ros", f"Reading {self.path}"):
            from rosbags import rosbag1, rosbag2
            from rosbags.typesys import Stores, get_typestore

        is_first = self.path.suffix.lower() == ".bag" and not self.path.is_dir()
        types = get_typestore(Stores.ROS1_NOETIC if is_first else Stores.ROS2_HUMBLE)
        with (
            reading(self.path / "metadata.yaml" if self.path.is_dir() else self.path, "a ROS bag"),
            (rosbag1 if is_first else rosbag2).Reader(self.path) as reader,
        ):
            yield reader, types.deserialize_ros1 if is_first else types.deserialize_cdr


def _cloud_of(message: Any, max_points: int) -> Cloud:
    require_at_most(message.height * message.width, max_points, "points")
    fields = {x.name.lower(): x for x in message.fields}
    if not {*"xyz"} <= fields.keys():
        raise ValueError(f"its fields are {some(fields, 10)}, without x, y and z")
    if not message.height * message.width:
        return Cloud(np.zeros((0, 3)))

    def column(name: str) -> np.ndarray:
        kind = (">" if message.is_bigendian else "<") + TYPES[fields[name].datatype]
        shape = (message.height, message.width)
        strides = (message.row_step, message.point_step)
        return np.ndarray(shape, kind, message.data, fields[name].offset, strides).ravel()

    time = time_field(fields)
    return Cloud(np.column_stack([column(x) for x in "xyz"]), times=column(time) if time else None)
