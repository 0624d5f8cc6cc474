"""A link to several views, its *members*, each of which gets a share of the listed frames.

LeRobot's trainer draws every listed frame once in an epoch. So a member gets its weight by having
its episodes listed more than once. Each member has a `LinkRecord` of its own.
"""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from trajstore._arrays import Floats, Ints, as_array
from trajstore._convert.export import new_path
from trajstore._convert.lerobot import exporter, features, statistics
from trajstore._convert.lerobot.data_export import subtasks_of
from trajstore._convert.lerobot.link import MEMBER_COLUMN, STORAGE_FORMAT, LinkedView, write_link
from trajstore._display import format_names, keyword, python_or_shell
from trajstore._read.gaps import Fill, rules_by_column
from trajstore._read.selection import Selection
from trajstore._storage.location import PathLike
from trajstore.errors import ArgumentError, SchemaError, TooLargeError

SHARE_TOLERANCE = 0.01
"""The most by which a member's share of the frames differs from its weight, as a part of that."""
MAX_LISTED_EPISODES = 2_000_000

Feature = dict[str, Any]
"""An entry of `features` in `meta/info.json`."""


def write_joint_link(
    selections: Sequence[Selection],
    dest: PathLike,
    weights: Any,
    pad: bool,
    fps: float | None,
    fill: Fill,
) -> None:
    shares = None if weights is None else _checked_shares(weights, len(selections))
    if len(selections) == 1:
        write_link(selections[0], dest, fps, fill)
        return
    urls = [selection.source.storage.url for selection in selections]
    _check_same_rate(urls, [one.state.settings.metadata.get("fps") for one in selections])
    rules = rules_by_column(fill, {name: None for one in selections for name in one.schema})
    members = [
        LinkedView(one, fps, {name: rules[name] for name in one.schema if name in rules})
        for one in selections
    ]
    _check_same_rate(urls, [features.as_number(member.description.rate) for member in members])
    subtasks = _common_subtasks(selections)
    infos = [member.description.info(member.videos) for member in members]
    joined = _joined_features(urls, [info["features"] for info in infos], pad)
    repeats = _repeats([np.diff(one.ends, prepend=0) for one in selections], shares)

    with new_path(dest) as root:
        for number, member in enumerate(members):
            member.scan(dest, with_curves=True)
            member.write_record(root, number)
        tasks = list({task: None for one in members for task in one.description.tasks.indices})
        rows = _episode_rows(members, repeats)
        exporter.write_episode_table(root, rows, {}, {}, members[0].description.notices)
        exporter.write_texts(root, "task", tasks)
        if subtasks:
            exporter.write_texts(root, "subtask", subtasks)
        frames = np.bincount([row[MEMBER_COLUMN] for row in rows], [row["length"] for row in rows])
        each = [member.description.statistics.overall for member in members]
        passes = frames / [selection.num_steps for selection in selections]
        exporter.write_json(root / "meta/stats.json", statistics.pooled(each, passes))
        info = _joined_info(infos) | {
            "total_episodes": len(rows),
            "total_frames": int(frames.sum()),
            "total_tasks": len(tasks),
            "splits": {"train": f"0:{len(rows)}"},
            "features": joined,
            "storage_format": STORAGE_FORMAT,
        }
        exporter.write_json(root / "meta/info.json", info)  # Last, since nothing opens without it.
    for member in members:
        member.description.note_losses()
        member.description.notices.log()


def _checked_shares(weights: Any, count: int) -> Floats:
    given = as_array(weights)
    are_numbers = given.shape == (count,) and given.dtype.kind in "iuf"
    if not are_numbers or not (np.isfinite(given) & (given > 0)).all():
        raise ArgumentError(
            f"{keyword('weights')} takes a number above 0 for each of the {count} linked stores "
            f"or views, not {weights!r}"
        )
    scaled = given / given.max()
    shares: Floats = scaled / scaled.sum(dtype=float)
    return shares


def _check_same_rate(urls: list[str], rates: list[Any]) -> None:
    known = [(url, rate) for url, rate in zip(urls, rates, strict=True) if rate is not None]
    for url, rate in known:
        if rate != known[0][1]:
            raise ArgumentError(
                f"a LeRobot dataset has one rate, but {known[0][0]} has {known[0][1]} steps a "
                f"second and {url} has {rate}: bring them to one rate with map"
            )


def _common_subtasks(selections: Sequence[Selection]) -> list[str | None]:
    """The texts of `subtask_index`. Raises if its numbers mean other things in two members."""
    users = [selection for selection in selections if "subtask_index" in selection.schema]
    for selection in users:
        if subtasks_of(selection) != subtasks_of(users[0]):
            raise SchemaError(
                f"{users[0].source.storage.url} and {selection.source.storage.url} number their "
                "subtasks differently: leave out 'subtask_index', or merge the stores"
            )
    return subtasks_of(users[0]) if users else []


def _joined_features(
    urls: list[str], each: list[dict[str, Feature]], pad: bool
) -> dict[str, Feature]:
    """The features of the link, from those of each member. Raises where they do not agree."""
    joined = {}
    for key in dict.fromkeys(key for own in each for key in own):
        found = [(url, own[key]) for url, own in zip(urls, each, strict=True) if key in own]
        joined[key] = _joined_feature(key, found, pad)
        lacking = [url for url, own in zip(urls, each, strict=True) if key not in own]
        has_zeros = joined[key]["dtype"] not in ("string", "language")
        if lacking and not (pad and has_zeros):
            rename = python_or_shell("renamed", "--rename")
            padding = (
                f", or give zeros in its place with {keyword('pad', True)}" if has_zeros else ""
            )
            raise SchemaError(
                f"{found[0][0]} has {key!r}, which {format_names(lacking)} lacks: leave it out, or "
                f"give the columns one name with {rename}{padding}"
            )
    return joined


def _joined_feature(key: str, found: list[tuple[str, Feature]], pad: bool) -> Feature:
    """One feature of the link, from the entry of each member that has it, by URL."""
    widest_url, widest = max(found, key=lambda pair: pair[1]["shape"])
    for url, own in found:
        is_camera = own["dtype"] in ("image", "video")
        are_vectors = len(own["shape"]) == len(widest["shape"]) == 1
        fits = own["shape"] == widest["shape"] or (pad and are_vectors)
        if _sort_of(own) != _sort_of(widest):
            advice = "leave it out, or convert it with map"
        elif fits:
            continue
        elif is_camera:
            advice = f"give them one size with {python_or_shell('resized', '--size')}"
        else:
            advice = f"add zeros with {keyword('pad', True)}" if are_vectors else "leave it out"
        raise SchemaError(
            f"{key!r} is {_sort_of(widest)} of the shape {widest['shape']} in {widest_url}, and "
            f"{_sort_of(own)} of the shape {own['shape']} in {url}: {advice}"
        )
    if widest["dtype"] in ("image", "video"):
        return next((own for _, own in found if own["dtype"] == "image"), widest)
    dtypes = {own["dtype"] for _, own in found}
    dtype = widest["dtype"] if len(dtypes) == 1 else np.result_type(*dtypes).name
    return widest | {"dtype": dtype, "names": _joined_names(key, found, widest["names"])}


def _sort_of(feature: Feature) -> str:
    """What members must share of a feature, beside its shape. LeRobot reads all floats alike."""
    dtype, info = str(feature["dtype"]), feature.get("info", {})
    if info.get("is_depth_map"):
        return f"depth in {info.get('depth_unit') or 'no stated unit'}"
    if dtype in ("image", "video"):
        return "a camera"
    return "float" if "float" in dtype else "integer" if "int" in dtype else dtype


def _joined_names(key: str, found: list[tuple[str, Feature]], widest: Any) -> Any:
    """The `widest` member's names, if no other differs. Raises at a joint in two positions."""
    seen: dict[str, tuple[str, int]] = {}
    for url, own in found:
        for position, label in enumerate(own["names"] or ()):
            other_url, other = seen.setdefault(label, (url, position))
            if other != position:
                raise SchemaError(
                    f"{url} has {label!r} at {key}[{position}], and {other_url} at "
                    f"{key}[{other}]: reorder it with map, and set its names"
                )
    return widest if widest and seen.keys() == set(widest) else None


def _joined_info(infos: list[dict[str, Any]]) -> dict[str, Any]:
    """The first member's `info.json`, with the robot that all share and the tools of any."""
    is_one_robot = all(info["robot_type"] == infos[0]["robot_type"] for info in infos)
    tools = {json.dumps(tool): tool for info in infos for tool in info.get("tools", ())}
    joined = infos[0] | ({} if is_one_robot else {"robot_type": None})
    return joined | ({"tools": list(tools.values())} if tools else {})


def _repeats(lengths: list[Ints], shares: Floats | None) -> list[Ints]:
    """How often to list each episode of each member, from their `lengths`. It is at least once."""
    if shares is None:
        return [np.ones_like(own) for own in lengths]
    sizes, counts = np.array([[own.sum(), len(own)] for own in lengths]).T
    fewest_passes = shares / sizes / (shares / sizes).min()
    # A share is exact to an episode, so a longer list brings it nearer.
    for scale in itertools.count(1):
        passes = scale * fewest_passes
        if not passes @ counts <= max(MAX_LISTED_EPISODES, counts.sum()):
            break
        repeats = list(map(_spread, lengths, passes))
        frames = np.array([own @ times for own, times in zip(lengths, repeats, strict=True)])
        if (abs(frames / frames.sum() - shares) <= SHARE_TOLERANCE * shares).all():
            return repeats
    raise TooLargeError(
        f"these weights would need a list of more than {MAX_LISTED_EPISODES:,} episodes: give a "
        "small member less weight, or link fewer episodes of a large one"
    )


def _spread(lengths: Ints, passes: float) -> Ints:
    """Repeats that come to `passes` over the frames. The extra ones are evenly spread."""
    whole, fraction = divmod(passes, 1)
    repeats, owed = np.full(len(lengths), int(whole)), 0.0
    for position, length in enumerate(lengths.tolist()):
        owed += fraction * length
        if owed >= length / 2:
            repeats[position] += 1
            owed -= length
    return repeats


def _episode_rows(members: list[LinkedView], repeats: list[Ints]) -> list[dict[str, Any]]:
    """The list of episodes. An episode's repeats follow it at once."""
    rows: list[dict[str, Any]] = []
    end = 0
    for number, (member, times) in enumerate(zip(members, repeats, strict=True)):
        own = member.description.episode_rows(member.addresses)
        for position in np.arange(len(own)).repeat(times):
            first, end = end, end + own[position]["length"]
            place = {"dataset_from_index": first, "dataset_to_index": end, MEMBER_COLUMN: number}
            rows.append(own[position] | place | {"episode_index": len(rows)})
    return rows
