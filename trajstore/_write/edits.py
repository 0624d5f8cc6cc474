"""Changes to a store in place. Each is one commit, proposed again if another writer comes first."""

import json
import time
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any
from uuid import uuid4

import numpy as np

from trajstore._arrays import Ints, integer, integers, run_lengths, run_starts
from trajstore._checksums import crc32c
from trajstore._columns.encodings import Encodings
from trajstore._columns.schema import Schema
from trajstore._columns.signals import CLOCK_COLUMN
from trajstore._display import format_names
from trajstore._format import metadata, tags, versions
from trajstore._format.attributes import attrs_text, parse_attrs
from trajstore._format.entry import Entry
from trajstore._format.header import MAX_NUMBER, Header, is_recording
from trajstore._format.manifest import FOLDER, file_of
from trajstore._format.pieces import from_steps, in_order, until_steps
from trajstore._format.state import State
from trajstore._format.table import Table
from trajstore._format.tags import Tag
from trajstore._read.episode_table import COMPUTED_COLUMNS
from trajstore._read.selection import Selection
from trajstore._read.source import Source, summed_rewards
from trajstore._write.transaction import Transaction
from trajstore.errors import (
    ArgumentError,
    ArgumentTypeError,
    ConflictError,
    CorruptionError,
    MissingEpisodeError,
    OutOfRangeError,
    SchemaError,
    storage_errors,
    with_prefix,
)


def check_present(state: State, ids: Ints) -> None:
    if len(absent := ids[~state.index.contains(ids)]):
        raise MissingEpisodeError(
            f"no episode {format_names(absent.tolist())} here, so nothing was changed: "
            "`episode_ids` lists the ids"
        )


def check_not_recording(state: State, edit: str, ids: Ints | None = None) -> None:
    """Raises if a writer is still recording one of the `ids`, or by default any episode."""
    active = [record for name, record in state.writers.items() if is_recording(name, record)]
    running = np.array([episode for record in active for episode in record.running], np.int64)
    if len(running := running if ids is None else np.intersect1d(running, ids)):
        raise ConflictError(
            f"cannot {edit} while episodes {format_names(running.tolist())} are being recorded: "
            "close their writer first"
        )


def check_clock_stays(schema: Schema, names: Container[str], how: str) -> None:
    """Raises if `names` has the column `time`, and the signals of `schema` follow it."""
    if CLOCK_COLUMN in names and (signals := [name for name, x in schema.items() if x.clock]):
        raise SchemaError(
            f"{CLOCK_COLUMN!r} cannot be {how}, since it is the clock of the signals "
            f"{format_names(signals)}. Drop those, or make another store with map"
        )


def delete(transaction: Transaction, ids: Ints) -> None:
    def propose(state: State) -> Entry | None:
        present = np.unique(ids[state.index.contains(ids)])
        return Entry(Header(removed=tuple(present.tolist()))) if len(present) else None

    transaction.commit(propose)


def set_capacity(transaction: Transaction, capacity: int | None, *, may_evict: bool) -> None:
    def propose(state: State) -> Entry | None:
        if capacity == state.capacity:
            return None
        if capacity and state.index.num_steps > capacity and not may_evict:
            raise ArgumentError(
                f"{transaction.source.storage.url} has {state.index.num_steps:,} steps, so a "
                f"capacity of {capacity:,} would evict some for good. If you want that, open it "
                f"without capacity=, and call set_capacity({capacity})"
            )
        settings = replace(state.settings, capacity=capacity)
        if capacity is None:  # A store with a capacity has kept no history.
            settings = replace(settings, history_start=state.number)
        return Entry(Header(settings=settings))

    transaction.commit(propose)


def set_encodings(transaction: Transaction, encodings: Encodings) -> None:
    """Keep `encodings` with the store, so that they also hold for handles that give none."""

    def propose(state: State) -> Entry | None:
        old, schema = state.settings, encodings.apply_to(state.schema)
        if any(column.clock for column in schema.values()) and schema[CLOCK_COLUMN].optional:
            raise SchemaError(f"{CLOCK_COLUMN!r} cannot be optional in a store that has signals")
        merged = encodings.over(old.pending_encodings)
        configs = {**old.encodings, **(merged.resolve(schema, schema) if schema else {})}
        new = replace(old, encodings=configs, pending_encodings=merged.record(schema))
        if schema != state.schema:
            return Entry(Header(settings=new), schema, keys=state.keys)
        return None if new == old else Entry(Header(settings=new))

    transaction.commit(propose)


# Attributes and metadata.


def set_attrs(
    transaction: Transaction, selection: Selection, given: Any, drop: str | Iterable[str]
) -> None:
    dropped = [drop] if isinstance(drop, str) else list(drop)
    if not all(isinstance(key, str) for key in dropped):
        raise ArgumentTypeError(f"drop lists the keys of attributes, not {drop!r}")
    changes = None if given is None else _attr_changes(selection, given)
    is_table = hasattr(given, "iloc")

    def propose(state: State) -> Entry | None:
        ids = state.index.episodes.id if changes is None else np.fromiter(changes, np.int64)
        check_present(state, ids)
        edited = []
        for episode in ids.tolist():
            old = state.attrs.text(episode)
            attrs = {key: x for key, x in parse_attrs(episode, old).items() if key not in dropped}
            for key, value in (changes or {}).get(episode, {}).items():
                if not (is_table and _is_same_number(attrs.get(key), value)):
                    attrs[key] = value
            text = json.dumps(attrs, separators=(",", ":"))
            if text != old:
                edited.append((episode, text))
        return Entry(Header(attrs=tuple(edited))) if edited else None

    transaction.commit(propose)


def _is_same_number(stored: Any, cell: Any) -> bool:
    """Whether a table's `cell` is the `stored` integer, which its column has made a float."""
    return type(stored) is int and type(cell) is float and stored == cell


def _attr_changes(selection: Selection, given: Any) -> dict[int, dict[str, Any]]:
    """The attributes to set, by episode id, as plain JSON values."""
    if hasattr(given, "iloc"):
        given = _attrs_from_table(selection, given.to_frame() if given.ndim == 1 else given)
    if not isinstance(given, Mapping):
        raise ArgumentTypeError(
            f"set_attrs takes {{id: attributes}} or a pandas DataFrame, not {type(given).__name__}"
        )
    changes = {}
    for episode, attrs in zip(integers("ids", list(given)).tolist(), given.values(), strict=True):
        try:
            changes[episode] = json.loads(attrs_text(attrs) or "{}")
        except SchemaError as error:
            raise with_prefix(f"episode {episode}", error) from None
    return changes


def _attrs_from_table(selection: Selection, frame: Any) -> dict[int, dict[str, Any]]:
    """The attributes in a DataFrame, which may be that of `episodes()`. A gap sets nothing."""
    if "episode" in frame and frame.index.name != "episode":
        raise ArgumentError(
            "the table has a column 'episode'. If that holds the ids, pass "
            "table.set_index('episode'); if the index does, table.rename_axis('episode')"
        )
    for labels, what in ((frame.index, "episodes"), (frame.columns, "attributes")):
        if len(twice := labels[labels.duplicated()]):
            raise ArgumentError(f"the table has the {what} {format_names(twice.tolist())} twice")
    ids = integers("the table's index of ids", frame.index.to_numpy())
    if computed := [label for label in COMPUTED_COLUMNS if label in frame]:
        selection.positions(ids)
        actual = selection.table().loc[ids]
        for label in computed:
            if label in actual and not _are_close(frame[label], actual[label]):
                raise ArgumentError(
                    f"{label!r} is computed, and the table's differs from the store's. Drop that "
                    f"column, or call it 'attrs.{label}' to set an attribute of that name"
                )
        frame = frame.drop(columns=[label for label in computed if label in actual])
    changes: dict[int, dict[str, Any]] = {episode: {} for episode in ids.tolist()}
    for label, column in frame.items():
        key = str(label).removeprefix("attrs.") if str(label)[6:] in COMPUTED_COLUMNS else label
        is_given = column.notna().to_numpy()
        for episode, value in zip(ids[is_given].tolist(), column[is_given].tolist(), strict=True):
            changes[episode][key] = value
    return changes


def _are_close(given: Any, actual: Any) -> bool:
    """Whether two columns are equal, but for the rounding that a spreadsheet does."""
    try:
        return bool(np.allclose(given.astype(float), actual.astype(float), 1e-4, equal_nan=True))
    except (TypeError, ValueError):
        return False


def set_metadata(transaction: Transaction, patch: Any) -> None:
    def propose(state: State) -> Entry | None:
        new = metadata.apply_patch(state.settings.metadata, patch, state.schema)
        if json.dumps(new) == json.dumps(state.settings.metadata):
            return None
        return Entry(Header(settings=replace(state.settings, metadata=new)))

    transaction.commit(propose)


# Trimming. Only the episodes' pieces in the index change.

_UNCHANGED = -1


def trim(transaction: Transaction, spans: Any) -> None:
    if not isinstance(spans, Mapping):
        raise ArgumentTypeError(f"trim takes {{id: (start, stop)}}, not {type(spans).__name__}")
    ids = integers("ids", list(spans))
    bounds = np.array(list(map(_span_bounds, ids.tolist(), spans.values())), np.int64).reshape(
        -1, 2
    )
    order = ids.argsort()
    ids, bounds = ids[order], bounds[order]

    def propose(state: State) -> Entry | None:
        check_present(state, ids)
        episodes = state.index.episodes_of(ids)
        starts = np.where(bounds[:, 0] == _UNCHANGED, episodes.start, bounds[:, 0])
        stops = np.where(bounds[:, 1] == _UNCHANGED, episodes.stop, bounds[:, 1])
        _check_inside(episodes, starts, stops)
        changes = (starts != episodes.start) | (stops != episodes.stop)
        if not changes.any():
            return None
        check_not_recording(state, "trim", ids[changes])
        pieces = _trimmed_pieces(
            transaction.source, state, episodes.rows(changes), starts[changes], stops[changes]
        )
        segments = tuple(state.segments[key] for key in np.unique(pieces.segment).tolist())
        return Entry(Header(replaced=tuple(ids[changes].tolist())), None, segments, pieces)

    transaction.commit(propose)


def _span_bounds(episode: int, span: Any) -> list[int]:
    if not isinstance(span, tuple | list | np.ndarray) or len(span) != 2:
        raise ArgumentTypeError(f"episode {episode} needs a (start, stop), not {span!r}")
    name = f"a step of episode {episode}"
    return [_UNCHANGED if step is None else integer(name, step, 0, MAX_NUMBER) for step in span]


def _check_inside(episodes: Table, starts: Ints, stops: Ints) -> None:
    is_bad = (starts < episodes.start) | (stops > episodes.stop) | (starts >= stops)
    if is_bad.any():
        at = is_bad.argmax()
        raise OutOfRangeError(
            f"cannot keep steps {starts[at]} to {stops[at]} of episode {episodes.id[at]}: it has "
            f"steps {episodes.start[at]} to {episodes.stop[at]}, and must keep at least one"
        )


def _trimmed_pieces(
    source: Source, state: State, episodes: Table, starts: Ints, stops: Ints
) -> Table:
    """The pieces of `episodes`, once each has only the steps from `starts` to `stops`."""
    pieces = state.index.pieces_of(episodes.id)
    pieces = from_steps(pieces, starts[episodes.id.searchsorted(pieces.episode)])
    pieces = until_steps(pieces, stops[episodes.id.searchsorted(pieces.episode)])
    firsts = run_starts(pieces.episode)
    lasts = firsts + run_lengths(firsts, len(pieces)) - 1
    pieces.begins[firsts] |= starts > episodes.start
    pieces.done[lasts] = episodes.complete
    outer = np.union1d(firsts, lasts)
    spans = pieces.episode[outer], pieces.step[outer], (pieces.step + pieces.length)[outer]
    pieces.reward[outer] = summed_rewards(source, state, *spans)
    return pieces


# Versions.


def restore(transaction: Transaction, at: str | int) -> None:
    """Make an earlier version the newest, by listing its segments and pieces again."""
    source = transaction.source
    version = versions.load_version(source.log.files, source.log.refresh(), at)
    _check_sound(source, version, f"version {at!r}")

    def propose(state: State) -> Entry:
        check_not_recording(state, "restore a version")
        if not _has_files(source, state, version):
            raise ConflictError(f"the files of version {at!r} have just been deleted")
        if state.capacity and version.index.num_steps > state.capacity:
            raise ArgumentError(
                f"version {at!r} has {version.index.num_steps:,} steps, but the store's capacity "
                f"is now {state.capacity:,}: raise that with set_capacity"
            )
        # A store cannot lose its columns, so a version from before the first data keeps today's.
        columns = (version if version.schema else state).settings
        settings = replace(
            state.settings,
            encodings=columns.encodings,
            pending_encodings=columns.pending_encodings,
            metadata=version.settings.metadata,
        )
        return replace(version.checkpoint(), header=Header(reset=True, settings=settings))

    transaction.commit(propose)


def undo_trim_or_delete(source: Source, before: State, ids: Ints) -> None:
    """For the viewer: give episodes the steps that they had `before`, and change nothing else."""
    pieces = before.index.pieces_of(ids)
    needed = {key: before.segments[key] for key in pieces.segment.tolist()}
    label = f"episode{'s' * (len(ids) > 1)} {format_names(ids.tolist())}"
    _check_sound(source, replace(before, segments=needed), label)

    def propose(state: State) -> Entry:
        if not _has_files(source, state, replace(before, segments=needed)):
            raise ConflictError(f"another program has since freed the files of {label}")
        if state.stored != before.stored:
            raise ConflictError(
                "another tab or program has since changed the columns or their values, so the "
                f"steps of {label} do not fit. Version {before.number} has them"
            )
        all_pieces = in_order(state.index.joined.pieces_without(ids).extended(pieces))
        attrs = tuple((x, before.attrs.text(x)) for x in ids[~state.index.contains(ids)].tolist())
        segments = tuple((needed | state.segments).values())
        texts = state.attrs.for_pieces(all_pieces.episode)
        header = Header(reset=True, attrs=attrs)
        return Entry(header, state.schema, segments, all_pieces, texts, state.keys)

    Transaction(source).commit(propose)


def undo_set_values(source: Source, before: State, after: State) -> None:
    """Undo the `set_values` that made `after`, by listing the files that it replaced again.

    The columns get their earlier keys back, so an earlier trim or deletion can be undone next.
    """
    if before.number != after.number - 1:  # Another writer came first, and its commits must stay.
        before = versions.load_version(source.log.files, source.log.state, after.number - 1)
    old = {key: x for key, x in before.segments.items() if after.segments.get(key, x) != x}
    _check_sound(source, replace(before, segments=old), "the earlier values")

    def propose(state: State) -> Entry:
        is_same = all(state.segments.get(key) == after.segments[key] for key in old)
        if state.stored != after.stored or not is_same:
            raise ConflictError("another tab or program has since changed or moved those values")
        if not _has_files(source, state, replace(before, segments=old)):
            raise ConflictError("another program has since freed the files of the earlier values")
        segments = tuple({**state.segments, **old}.values())
        whole = state.checkpoint()
        return replace(whole, header=Header(reset=True), segments=segments, keys=before.keys)

    Transaction(source).commit(propose)


def _check_sound(source: Source, version: State, label: str) -> None:
    """Refuse to bring back damaged files, since a vacuum would then delete the sound ones.

    A file that is out of use is read whole. Of one that is in use, only the end is read.
    """
    storage, state = source.storage, source.log.state
    with storage_errors(f"read {storage.url}"):
        for name, file in version.files.items():
            url = f"{storage.url}/{file.file}"
            try:
                if name in state.files:
                    [tail] = storage.read_ranges([file.manifest_range])
                    is_sound = crc32c(tail) == file.manifest_crc32c
                else:
                    is_sound = crc32c(storage.read(file.file)) == file.crc32c
                problem = None if is_sound else "damaged"
            except FileNotFoundError:
                # If upkeep has deleted the file, that is no damage, and `_has_files` reports it.
                newest = source.log.refresh()
                problem = "missing" if name in newest.files or name in newest.tags.pins else None
            if problem:
                message = f"cannot restore {label}, so nothing was changed: {url} is {problem}"
                raise CorruptionError(message, file=url)


def _has_files(source: Source, state: State, version: State) -> bool:
    """Whether all files of `version` are still there.

    The log alone cannot tell: on a full disk, retired files are deleted before it says so.
    """
    retired = {file_of(name) for name in version.files if name in state.retired}
    listed = source.storage.files(FOLDER) if retired else []
    return all(map(state.keeps, version.files)) and retired <= {f"{FOLDER}/{x}" for x in listed}


MAX_TAGS = 10_000
MAX_NAME_LENGTH = 256


def tag(transaction: Transaction, name: str) -> None:
    """Write the newest state to a file of its own, and commit its name."""
    if not isinstance(name, str):
        raise ArgumentTypeError(f"a tag's name must be a str, not {name!r}")
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise ArgumentError(
            f"a tag's name has 1 to {MAX_NAME_LENGTH} printable characters: {name!r}"
        )
    source = transaction.source
    written: list[tuple[str, State]] = []  # Each tag file's name, and the state in it.

    def write(state: State) -> None:
        _check_tag_is_free(state, name)
        file_name = f"{uuid4().hex}.arrow"
        written.append((file_name, state))
        source.storage.put(f"{tags.FOLDER}/{file_name}", versions.encode_tagged(state))

    def propose(state: State) -> Entry:
        _check_tag_is_free(state, name)
        if not written[-1][1].files.keys() <= state.files.keys():  # Some may be gone already.
            write(state)
        file_name, version = written[-1]
        record = Tag(version.number, file_name, state.number + 1, time.time())
        return Entry(Header(tagged={name: record}))

    try:
        transaction.commit(propose, lambda: write(source.log.refresh()))
    finally:
        unused = written if transaction.token.is_committed is False else written[:-1]
        with suppress(OSError):  # A vacuum will find the files that stay.
            for file_name, _ in unused:
                source.storage.delete(f"{tags.FOLDER}/{file_name}")


def _check_tag_is_free(state: State, name: str) -> None:
    if name in state.tags.by_name:
        number = state.tags.by_name[name].number
        raise ArgumentError(f"the tag {name!r} names commit {number} already: untag it first")
    if len(state.tags.by_name) >= MAX_TAGS:
        raise ArgumentError(f"a store has at most {MAX_TAGS:,} tags")


def untag(transaction: Transaction, name: str) -> None:
    file = ""

    def propose(state: State) -> Entry:
        nonlocal file
        file = versions.tag_named(state, name).file
        freed = state.tags.untagged([name])[1]
        return Entry(Header(untagged=(name,), released=tuple(freed)))

    transaction.commit(propose)
    with suppress(OSError):
        transaction.source.storage.delete(file)
