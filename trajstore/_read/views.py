"""The work behind the small methods of `View`: narrowing it, looking up episodes, describing it."""

from collections.abc import Iterable
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from trajstore._arrays import Ints, find, integer, integers
from trajstore._columns.schema import expand
from trajstore._display import format_count, html_page, truncate
from trajstore._read.filters import ByExactSplit, ById, ByPredicate, ByStableSplit
from trajstore._read.selection import Selection
from trajstore._read.stored_episode import StoredEpisode
from trajstore.episode import Episode, html_columns, read_only
from trajstore.errors import ArgumentError, ArgumentTypeError, MissingEpisodeError

_MAX_CHARACTERS = 200


def with_columns(old: Selection, paths: tuple[str, ...], *, keep: bool) -> Selection:
    """The selection with only the columns under `paths` if `keep`, and else without them."""
    if old.schema:
        expand(paths, old.schema)  # Raises at an unknown path.
    new = replace(old, projections=(*old.projections, (keep, paths)))
    if not new.schema and (old.schema or not paths) and (keep or paths):
        raise ArgumentError("that would leave no column")
    return new


def filtered(selection: Selection, predicate: Any, ids: Iterable[int] | None) -> Selection:
    if (predicate is None) == (ids is None) or not (predicate is None or callable(predicate)):
        raise ArgumentTypeError("filter takes either a function of episodes(), or ids=")
    if ids is None:
        return selection.filtered(ByPredicate(predicate))
    wanted = np.unique(integers("ids", ids))
    selection.positions(wanted)  # Raises at an unknown id.
    return selection.filtered(ById(wanted))


def split(
    selection: Selection, fraction: float, seed: int, stable: bool
) -> tuple[Selection, Selection]:
    if not isinstance(fraction, Real) or not 0 <= float(fraction) <= 1:
        raise ArgumentError(f"the fraction must be from 0 to 1, not {fraction!r}")
    seed = integer("seed", seed)
    first: ByStableSplit | ByExactSplit
    if stable:
        earlier = [one for one in selection.filters if isinstance(one, ByStableSplit)]
        first = ByStableSplit(float(fraction), seed, earlier[-1] if earlier else None)
    else:
        depth = sum(isinstance(one, ByExactSplit) for one in selection.filters)
        ids, next_id = selection.episodes.id, selection.state.next_episode
        first = ByExactSplit.of(ids, next_id, fraction, seed, depth)
    return selection.filtered(first), selection.filtered(replace(first, side=False))


def episode_ids(selection: Selection) -> Ints:
    """The index's own array of ids, made read-only."""
    ids = selection.episodes.id.view()
    ids.flags.writeable = False
    return ids


def has_episode(selection: Selection, episode_id: object) -> bool:
    is_id = isinstance(episode_id, int | np.integer) and 0 <= episode_id < 2**63
    return bool(is_id and find(selection.episodes.id, np.array([episode_id]))[1][0])


def episode(selection: Selection, episode_id: int) -> Episode:
    episode_id = integer("an episode id", episode_id)
    try:
        [position] = selection.positions(np.array([episode_id]))
    except MissingEpisodeError as error:
        if not 0 <= episode_id < selection.num_episodes:
            raise
        raise MissingEpisodeError(
            f"{error}. A view is indexed by id, not by position: for a DataLoader, wrap it in "
            "trajstore.torch.EpisodeDataset(view)"
        ) from None
    return StoredEpisode.at(selection, position)


def tags(selection: Selection) -> dict[str, int]:
    numbers = {name: tag.number for name, tag in selection.state.tags.by_name.items()}
    return read_only(numbers, "call store.tag or store.untag")


def format_contents(selection: Selection) -> str:
    """How much a selection holds, such as "1 episode, 300 steps"."""
    episodes, steps = selection.num_episodes, selection.num_steps
    return f"{format_count(episodes, 'episode')}, {format_count(steps, 'step')}"


def as_text(class_name: str, selection: Selection) -> str:
    lines = [f"<{class_name} {selection.source.storage.url!r}: {format_contents(selection)}"]
    names = [truncate(name, _MAX_CHARACTERS) for name in selection.schema]
    width = max(map(len, names), default=0)
    for name, column in zip(names, selection.schema.values(), strict=True):
        holds = truncate(column, _MAX_CHARACTERS)
        lines.append(f"  {name:{width}}  {holds}{', final' if column.final else ''}")
    return "\n".join(lines) + ">"


def as_html(class_name: str, selection: Selection) -> str:
    title = f"{class_name} {selection.source.storage.url}"
    return html_page(title, format_contents(selection), html_columns(selection.schema))
