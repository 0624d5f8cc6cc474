"""Episodes and steps as pandas DataFrames."""

import math
import os
import resource
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from trajstore._arrays import Floats, ranges
from trajstore._errors import TooLargeError
from trajstore._reading import tabular
from trajstore._reading.episode import parse_attrs
from trajstore._reading.rewards import has_reward, reward_sums
from trajstore._segment import values
from trajstore._segment.schema import Schema

if TYPE_CHECKING:
    from trajstore._reading.selection import Selection

_INDEX_BYTES = 32  # A step's share of the MultiIndex, while it is built.
_ARRAY_BYTES = 120  # A NumPy array in a cell.


def episode_table(selection: "Selection") -> pd.DataFrame:
    episodes, state = selection.episodes, selection.state
    columns: dict[str, Any] = {
        "length": episodes.stop - episodes.start,
        "complete": episodes.complete,
    }
    if has_reward(state.schema):
        columns["total_reward"] = _total_rewards(selection)
    texts = state.attrs.texts(episodes.id)
    if texts.null_count < len(texts):
        pairs = zip(episodes.id.tolist(), texts.to_pylist(), strict=True)
        records = [parse_attrs(episode, text) if text else {} for episode, text in pairs]
        keys = {key: None for record in records for key in record}
        for key in keys:
            label = key
            while label in columns or (label != key and label in keys):
                label = f"attrs.{label}"
            columns[label] = _attribute([record.get(key) for record in records])
    return pd.DataFrame(columns, index=pd.Index(episodes.id, name="episode", copy=True))


def _total_rewards(selection: "Selection") -> Floats:
    """The log has each piece's sum, which is out of date once its first steps are evicted."""
    totals, state = selection.episodes.reward.copy(), selection.state
    if (is_trimmed := selection.episodes.start > 0).any():
        trimmed = selection.episodes.rows(is_trimmed)
        spans, lengths = (trimmed.id, trimmed.start, trimmed.stop), trimmed.stop - trimmed.start
        schema = {"reward": state.schema["reward"]}
        steps = {"reward": [selection.source.read_spans(state, schema, *spans)["reward"]]}
        totals[is_trimmed] = reward_sums(state.schema, steps, lengths.cumsum() - lengths)
    return totals


def _attribute(cells: list[Any]) -> Any:
    """A column that changes no value. Left alone, pandas would round a seed beside a gap."""
    types = set(map(type, cells))
    present = types - {type(None)}
    whole = [cell for cell in cells if type(cell) is int]
    least, most = min(whole, default=0), max(whole, default=0)
    if present == {int} and (max(-least, most) < 2**63 or (least >= 0 and most < 2**64)):
        dtype = "Int64" if most < 2**63 else "UInt64"
        return pd.array(cells, dtype=dtype) if types != present else np.array(cells, dtype.lower())
    if present == {bool}:
        return pd.array(cells, dtype="boolean") if types != present else np.array(cells)
    if present <= {int, float} and present and max(-least, most) <= 2**53:
        return np.array(cells, dtype=np.float64)
    return np.fromiter(cells, object, len(cells))


def step_table(selection: "Selection", paths: str | Iterable[str] | None) -> pd.DataFrame:
    schema = tabular.chosen(selection, paths)
    steps = selection.num_steps
    boxed = sum(column._is_array and not tabular.is_spread(column) for column in schema.values())
    size = steps * (tabular.row_bytes(selection, schema) + _INDEX_BYTES + _ARRAY_BYTES * boxed)
    if size < 0.8 * (limit := _memory_limit()):
        with suppress(MemoryError):
            return _step_table(selection, schema)
    raise TooLargeError(
        f"{steps:,} steps of these columns take about {size / 1e9:,.1f} GB, which does not fit in "
        f"this machine's {limit / 1e9:,.1f} GB of memory. Stream them with to_arrow(), or ask for "
        "less with columns= or filter()"
    )


def _step_table(selection: "Selection", schema: Schema) -> pd.DataFrame:
    source, episodes = selection.source, selection.episodes
    stored = source.read_spans(selection.state, schema, episodes.id, episodes.start, episodes.stop)
    lengths = episodes.stop - episodes.start
    steps = ranges(episodes.start, lengths)
    first, last = (episodes.start.min(), episodes.stop.max()) if len(episodes) else (0, 0)
    index = pd.MultiIndex(
        levels=[pd.Index(episodes.id, copy=True), pd.RangeIndex(first, last)],
        codes=[np.repeat(np.arange(len(lengths)), lengths), steps - first],
        names=["episode", "step"],
        verify_integrity=False,
    )
    frames = [pd.DataFrame(index=index)]
    for name, column in schema.items():
        if not column._is_array:
            cells = values.decode_cells(name, column, stored[name], trusted=source.options.trusted)
        elif tabular.is_spread(column):
            cells = tabular.as_numpy(column, stored[name])
            cells = cells.reshape(len(steps), math.prod(column.shape))
        else:
            cells = np.fromiter(tabular.as_numpy(column, stored[name]), object, len(steps))
        dtype = None if column.kind == "text" else cells.dtype
        frames.append(pd.DataFrame(cells, index, tabular.labels(name, column), dtype, copy=False))
    return pd.concat(frames, axis=1)


def _memory_limit() -> int:
    """The machine's memory, or the less that a container or `ulimit` allows."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limit for limit in limits if limit > 0)
