"""A stage's log: a JSON line a step, and the same numbers for TensorBoard."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary

from iptx_jax.hosts import is_first_host
from iptx_jax.storage import AnyPath, Json, is_remote, write_bytes, writing

FILE_NAME = "metrics.jsonl"
FORMAT_VERSION = 1


def as_json_lines(records: list[Json]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def _scalars(record: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _scalars(value, f"{prefix}{key}/")
        elif key not in ("format_version", "stage", "step"):
            yield prefix + key, value


class MetricsLog:
    """Every host keeps the records, and the first writes them."""

    def __init__(self, folder: AnyPath, stage: str, resumed_at: int | None) -> None:
        self._path, self.stage = folder / FILE_NAME, stage
        self._scratch = TemporaryDirectory() if is_remote(folder) else None
        self._events_folder = Path(self._scratch.name if self._scratch else folder)
        self._events: EventsWriter | None = None
        # Steps after the checkpoint are about to be taken again, and the last line may be cut off.
        lines = self._path.read_text().split("\n")[:-1] if resumed_at is not None else []
        self.records: list[Json] = [each for each in map(json.loads, lines) if each["step"] <= (resumed_at or 0)]

    def add(self, step: int, **figures: Any) -> None:
        record = {"format_version": FORMAT_VERSION, "stage": self.stage, "step": step, **figures}
        self.records.append(record)
        if is_first_host():
            with writing(self._path):
                self._append(record)

    def _append(self, record: Json) -> None:
        if self._events is None:
            self._events = EventsWriter(str(self._events_folder / "events"))
            self.flush()
        elif not is_remote(self._path):
            with self._path.open("ab") as file:
                file.write(as_json_lines([record]))
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in _scalars(record)]
        self._events.write_event(Event(wall_time=time.time(), step=record["step"], summary=Summary(value=values)))

    def flush(self) -> None:
        """Call before saving a checkpoint, so that the log reaches as far. An object store cannot append."""
        if self._events is not None:
            write_bytes(self._path, as_json_lines(self.records))
            self._events.flush()
            for path in self._events_folder.iterdir() if self._scratch else []:
                write_bytes(self._path.parent / path.name, path.read_bytes())
