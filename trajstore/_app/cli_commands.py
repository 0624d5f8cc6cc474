"""The commands of `trajstore`. Each one's docstring is its `--help`, so it fits 80 columns."""

import json
import shlex
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import numpy as np

import trajstore
from trajstore import Store, View
from trajstore._app import cli_labels, pictures
from trajstore._app.cli_report import Report, table
from trajstore._columns.schema import expand, is_under
from trajstore._convert.csv_file import Sheet
from trajstore._convert.export import new_path
from trajstore._convert.lerobot.joint_link import write_joint_link
from trajstore._display import format_bytes, format_count, format_names, truncate
from trajstore._format.metadata import PLAN
from trajstore._read.gaps import rules_by_column
from trajstore._read.selection import frame_columns
from trajstore._read.sizes import sizes
from trajstore._read.verify import verify as verify_store
from trajstore._read.views import format_contents
from trajstore.errors import ArgumentError, CorruptionError, needs_extra, storage_errors


def open_store(args: Namespace, mode: Literal["r", "a"] = "r", **options: Any) -> Store:
    """Open the existing store that the arguments name, at the version of --at if there is one."""
    options |= {"trusted": args.trusted, "storage_options": args.storage_options}
    store = trajstore.open(args.store, **options)  # Fails where "a" would create a store.
    if mode == "a":
        return trajstore.open(args.store, mode, **options)
    if args.at is None:
        return store
    return trajstore.open(args.store, at=parse_version(store, args.at), **options)


def parse_version(store: Store, text: str) -> str | int:
    """The tag or commit number that `text` means. In a shell, the tag "3" looks like a number."""
    if not text.isdecimal():
        return text
    number, tagged = int(text), store.tags.get(text)
    if tagged is None:
        return number
    if number != tagged and number <= commit_number(store):
        raise ArgumentError(
            f"{text} is both a tag and a commit's number: write {tagged} for the tag, which names "
            f"that commit, or 0{text} for commit {number}"
        )
    return text


def commit_number(store: Store) -> int:
    return store._selection.state.number


def summary(store: Store) -> dict[str, Any]:
    stored = sum(file.size for file in store._selection.state.files.values())
    return {
        "path": store.path,
        "episodes": len(store),
        "steps": store.num_steps,
        "stored_bytes": stored,
    }


def summary_line(store: Store) -> str:
    stored = format_bytes(summary(store)["stored_bytes"])
    return f"{truncate(store.path, 1000)}: {format_contents(store._selection)}, {stored} stored"


def summary_report(store: Store, remark: str = "", **details: Any) -> Report:
    """A report of the store's summary. `remark` is added to the text, and `details` to JSON."""
    return Report(summary(store) | details, lambda: summary_line(store) + remark)


EXPORTS = ("lerobot", "minari", "zarr", "parquet")

_MAX_ELEMENTS = 32


def info(args: Namespace) -> Report:
    """Columns, shapes, encodings and sizes; metadata and tags.

    The stored size counts the files that the newest version uses. Files that only
    tags keep are shown separately, and as `held_bytes` in JSON.
    """
    store = open_store(args)
    rows, columns, total = [], {}, 0
    for name, size in sizes(store._selection).items():
        column = store.schema[name]
        encodings, raw, stored = size
        final = "yes" if column.final else ""
        ratio = f"{raw / stored:,.1f}x" if raw and stored else ""
        amounts = format_bytes(raw), format_bytes(stored), ratio
        rows.append([name, str(column), final, ", ".join(encodings), *amounts])
        columns[name] = asdict(column) | size._asdict()
        total += raw or 0
    data = summary(store) | {"capacity": store.capacity, "columns": columns, "raw_bytes": total}
    text = summary_line(store)
    if rows:
        text += f", {format_bytes(total)} raw"
    if store.capacity:
        text += f", capacity {store.capacity:,}"
    if rows:
        header = ["column", "holds", "final", "encoding", "raw", "stored", "ratio"]
        text += f"\n\n{table(header, rows, right=header[4:])}"
    metadata = store.metadata
    held = store._selection.state.tags.held_bytes
    data |= {"metadata": metadata, "tags": store.tags, "held_bytes": held}
    if metadata:
        text += f"\n\n{table(['metadata', 'value'], _metadata_rows(metadata))}"
    if store.tags:
        text += f"\n\n{table(['tag', 'commit'], list(store.tags.items()))}"
        if held:
            text += f"\nOnly tags hold a further {format_bytes(held)}."
    return Report(data, lambda: text)


def _metadata_rows(metadata: dict[str, Any]) -> list[list[str]]:
    """A row for each entry. A mapping, such as `names`, gets a row for each of its keys."""
    values = []
    for key, value in metadata.items():
        if isinstance(value, dict) and value and key != PLAN:
            values += [(f"{key}/{inner}", item) for inner, item in value.items()]
        else:
            values.append((key, value))
    return [[path, json.dumps(value, ensure_ascii=False)] for path, value in values]


def episodes(args: Namespace) -> Report:
    """A row for each episode: length, reward and attributes.

    The ids are in the column `episode`. If an attribute has that name, the ids'
    column gets underscores in front until its name is free.
    """
    frame = open_store(args).episodes()
    id_label = "episode"
    while id_label in frame:  # An attribute may have any name.
        id_label = f"_{id_label}"
    header = [id_label, *frame.columns]
    cells = frame.astype(object).where(frame.notna(), None)
    rows = list(cells.itertuples(name=None))
    records = [dict(zip(header, row, strict=True)) for row in rows]
    return Report(records, lambda: table(header, rows))


def stats(args: Namespace) -> Report:
    """Mean, deviation, extremes and quantiles of each numeric element."""
    statistics = open_store(args).stats(args.columns)
    rows = []
    keys = ["mean", "std", "min", "q01", "q50", "q99", "max", "nans"]
    counts = ["absent"] if any("absent" in values for values in statistics.values()) else []
    for name, values in statistics.items():
        elements = list(np.ndindex(np.shape(values["mean"])))
        shown = elements if args.columns or len(elements) <= _MAX_ELEMENTS else elements[:3]
        names = values.get("names") or [",".join(map(str, element)) for element in shown]
        for element, element_name in zip(shown, names, strict=False):
            label = f"{name}[{element_name}]" if element else name
            numbers = [values[key][element].item() for key in keys]
            rows.append([label, *numbers, *map(values.get, counts)])
        if len(shown) < len(elements):
            rows.append(
                [f"{name}: name it for all {len(elements):,}", *[None] * len(keys + counts)]
            )
    return Report(statistics, lambda: table(["column", *keys, *counts], rows))


def show(args: Namespace) -> Report:
    """Draw the store, or one episode; or make a video of one.

    It needs the `plot` extra, and never replaces a file.

    The store's picture has the episodes' lengths, their total rewards, and the
    sizes of the eight largest columns.

    An episode's picture has a filmstrip of each camera, above plots of the actions,
    state and reward. Each frame is from the middle of the steps below it.
    - By default it has up to 6 cameras and 5 other columns. --columns can name up
      to 24 of each.
    - A vector of over 10 elements becomes a heat map. The metadata's `names` label
      lines, and heat maps of up to 64 rows.
    - An episode is thinned to 50,000 steps. A signal that is faster than the steps
      is drawn from its own samples, up to 50,000.
    - An absent frame is pale stripes, and an absent number is a break in its line.

    An output that ends in .mp4, .mkv or .mov is a video of the episode's cameras,
    side by side.
    """
    store = open_store(args)
    is_overview = args.episode is None
    name = Path(store.path).stem + ("" if is_overview else f"-{args.episode}")
    file = Path(args.output or f"{name}.png")
    suffixes = pictures.PICTURE_SUFFIXES + (() if is_overview else pictures.VIDEO_SUFFIXES)
    if file.suffix.lower() not in suffixes:
        raise ArgumentError(f"the output must end in one of {', '.join(suffixes)}; {file} does not")
    if is_overview and args.columns:
        raise ArgumentError("--columns is for the picture of an episode")
    with new_path(file) as path:
        if is_overview:
            pictures.draw_overview(store, path)
        elif file.suffix.lower() in pictures.VIDEO_SUFFIXES:
            pictures.write_video(_select_columns(store, args), args.episode, path, args.fps)
        else:
            view = _select_columns(store, args)
            pictures.draw_filmstrip(view, args.episode, path, are_named=bool(args.columns))
    return _file_report(file)


def view(args: Namespace) -> Report:
    """Look through the episodes in a browser and, with --edit, curate them.

    It needs the `view` extra. If the store is made anew, start the viewer again.

    The table of episodes:
    - It has up to 24 columns, and then the measures of `quality()`. An attribute
      named as a measure, `episode` or the column `task` starts with `attrs.`.
    - The table lists each episode's first task. A search looks in all its tasks.
    - A search ignores case. A bare word matches the task, the id, or an attribute
      that is not a file's path. `name=value` matches any item of a list.
    - Episodes that arrive later are measured against a new sample, so their flags
      can differ from those of `quality()`.

    An episode's page:
    - It shows up to 12 cameras, 12 text columns and 32 elements of a column. A text
      is cut at 20,000 characters. A float has 6 digits or 3 decimals, whichever is
      more.
    - It plays at the episode's `fps`, or the metadata's, or 30. Above 30 steps a
      second, it leaves steps out. If the store is too slow, the player waits, so
      all that you see belongs to the step that is named. The keys - and + change
      the speed.
    - A chart has up to 2,000 points, so a short spike may show only when you zoom.
      A fast signal is drawn from its own samples once the chart spans at most 2,000
      steps and 20,000 samples.
    - A line is compared with those of the same name, or else with those at the same
      position in columns of the same size.
    - Frames of over 256 pixels a side are sent as JPEG, at up to 960 pixels.
    - Depth and masks get one range of greys for the whole episode. Only 0, 65535,
      NaN and infinity are black. A grey uint8 frame counts as a mask if its values
      stay below 32.
    - Absent values are marked. Damage blanks only the frames and lines it hits.

    Edits:
    - A new task replaces the one on screen, at the steps that have it in `task`.
      Other columns, such as `language_instruction`, stay as they are.
    - An attribute keeps the type that it has in the episode, or else in the nearest
      of 1,000 episodes on each side. Plain text for a list of texts becomes its
      only item. A new attribute is read as JSON if it can be, and else as text.
    - The viewer frees no files. `trajstore compact` and `trajstore vacuum` do.
    """
    if args.edit and args.at is not None:
        raise ArgumentError("a version can only be read: leave out --edit or --at")
    if not 0 <= args.port < 1 << 16:
        raise ArgumentError(f"a port is from 0 to 65535, not {args.port}")
    store = open_store(args, "a" if args.edit else "r")
    with needs_extra("view"):
        from trajstore._app.viewer_server import Server

    server = Server(store, args.at, args.host, args.port)
    line = f"Open {server.address} in a browser. Ctrl-C stops it."
    print(json.dumps({"address": server.address}) if args.json else line, flush=True)
    server.run()
    return Report({"stopped": True}, lambda: "Stopped.")


def verify(args: Namespace) -> Report:
    """Decode every value, and name the episodes that damage affects."""
    try:
        store = open_store(args)
    except CorruptionError as error:
        text = f"{error}. The store does not open: see 'Damage' in docs/durability.md"
        data: dict[str, Any] = {
            "problems": [asdict(trajstore.Problem("log", text))],
            "episodes": [],
        }
        return Report(data, lambda: truncate(text, 1000), is_sound=False)
    problems = store.verify()
    lost = sorted({episode for problem in problems for episode in problem.episodes})
    lines = [truncate(problem, 1000) for problem in problems]
    if problems:
        lines.append(f"Affected episodes: {' '.join(map(str, lost)) or 'none'}")
    else:
        lines.append(f"{summary_line(store)}, all sound")
    if lost:
        lines.append("To save the others: trajstore copy STORE DEST --skip-damaged")
    data = {"problems": list(map(asdict, problems)), "episodes": lost}
    return Report(data, lambda: "\n".join(lines), is_sound=not problems)


def import_(args: Namespace) -> Report:
    """Make a store of a dataset in another format; or, with --dry-run, print the plan."""
    if args.dest is None and not args.dry_run:
        raise ArgumentError("give DEST, the new store; or --dry-run, to see the plan")
    named = Counter([*args.png, *args.jpeg, *args.video])
    if twice := [name for name, count in named.items() if count > 1]:
        raise ArgumentError(f"{twice[0]!r} can have only one of --video, --jpeg and --png")
    encodings: dict[str, Any] = dict.fromkeys(args.png, trajstore.Png())
    if args.quality is not None and not args.jpeg:
        raise ArgumentError("--quality is for the columns that --jpeg names")
    jpeg = trajstore.Jpeg() if args.quality is None else trajstore.Jpeg(args.quality)
    encodings |= dict.fromkeys(args.jpeg, jpeg)
    video = {key: getattr(args, key) for key in ("codec", "crf", "keyframe_interval")}
    video = {key: value for key, value in video.items() if value is not None}
    if video and not args.video:
        raise ArgumentError("--codec, --crf and --keyframe-interval are for the columns of --video")
    encodings |= dict.fromkeys(args.video, trajstore.Video(**video))
    keys = ["format", "split", "columns", "max_episodes", "missing", "ends", "storage_options"]
    options = {
        key: getattr(args, key) for key in [*keys, "exclude", "episode_by", "clock", "optional"]
    }
    options |= {"rename": _renames(args), "signals": dict(args.signals), "encodings": encodings}
    if args.dry_run:
        plan = trajstore.plan_import(args.source, **options)
        return Report(asdict(plan), lambda: str(plan))
    return summary_report(
        trajstore.import_dataset(args.source, args.dest, workers=args.workers, **options)
    )


def export(args: Namespace) -> Report:
    """Write a LeRobot or Minari dataset, a Zarr group for diffusion_policy, or a Parquet file."""
    view = _select_columns(open_store(args), args)
    format = args.format or Path(args.dest).suffix[1:]
    if format not in EXPORTS:
        raise ArgumentError(f"{args.dest} ends in neither .zarr nor .parquet: give --format")
    options = {key: x for key in ("fps", "version") if (x := getattr(args, key)) is not None}
    if format == "lerobot":
        view.to_lerobot(args.dest, fill=_fill([view], args), **options)
    elif options:
        raise ArgumentError(f"--{next(iter(options))} is for --format lerobot, not {format}")
    else:
        writers = {"minari": view.to_minari, "zarr": view.to_zarr, "parquet": view.to_parquet}
        writers[format](args.dest, fill=_fill([view], args))
    return _file_report(args.dest)


def _paths_in_each(paths: Iterable[str], views: list[View]) -> list[list[str]]:
    """For each view, the `paths` that it has. Raises at a path that none has."""
    expand(paths, {name: None for view in views for name in view.schema})
    return [[x for x in paths if any(is_under(name, x) for name in view.schema)] for view in views]


def link(args: Namespace) -> Report:
    """Make a LeRobot dataset that reads its steps from the stores, for lerobot-train.

    With several stores, --columns and then --rename apply to each store that has
    those columns.
    """
    caches = {"disk_cache": args.disk_cache, "disk_cache_bytes": args.disk_cache_bytes}
    views: list[View] = [
        open_store(Namespace(**vars(args), store=x), **caches) for x in args.stores
    ]
    if args.columns:
        selected = zip(views, _paths_in_each(args.columns, views), strict=True)
        views = [view.select(*paths) for view, paths in selected]
    if moves := _renames(args):
        moved = zip(views, _paths_in_each(moves, views), strict=True)
        views = [view.renamed({path: moves[path] for path in paths}) for view, paths in moved]
    if args.size:
        cameras = [dict.fromkeys(frame_columns(view._selection), args.size) for view in views]
        if not any(cameras):
            raise ArgumentError("--size is for image columns, and there is none")
        views = list(map(View.resized, views, cameras))
    selections = [view._selection for view in views]
    write_joint_link(selections, args.dest, args.weights, args.pad, args.fps, _fill(views, args))
    train = shlex.join(
        [
            "lerobot-train",
            f"--dataset.repo_id=local/{Path(args.dest).name}",
            f"--dataset.root={args.dest}",
            "--dataset.discover_packages_path=trajstore.lerobot",
        ]
    )
    return Report({"path": args.dest}, lambda: f"Wrote {args.dest}. Train on it with:\n{train} ...")


def copy(args: Namespace) -> Report:
    """Copy a store, also while it is written; or some of it.

    With --skip-damaged, it saves the episodes that are sound in the columns that
    are copied. A copy that leaves out episodes or columns gets new ids, from 0.
    """
    store = open_store(args)
    view = _select_columns(store, args)
    if args.skip_damaged and (problems := _problems_of(view)):
        lost = [episode for problem in problems for episode in problem.episodes]
        view = view.filter(ids=np.setdiff1d(view.episode_ids, np.array(lost, np.int64)))
    copied = view.copy(args.dest, storage_options=args.storage_options)
    damaged = len(store) - len(view)
    remark = f", without {format_count(damaged, 'damaged episode')}" if damaged else ""
    return summary_report(copied, remark)


def _problems_of(view: View) -> list[trajstore.Problem]:
    """As `Store.verify`, but damage in a column that `view` lacks costs no episode."""
    source, state = view._selection.source, view._selection.state
    return verify_store(source, set(map(state.key_of, view.schema)))


def compact(args: Namespace) -> Report:
    """Merge small files, and drop the rows of deleted episodes."""
    store = open_store(args, "a")
    store.compact()
    return summary_report(store)


def vacuum(args: Namespace) -> Report:
    """Delete the files that the store no longer needs.

    It can also delete the history, so first tag the versions that you want to keep.
    """
    store = open_store(args, "a")
    store.vacuum()
    return summary_report(store)


def _select_columns(store: Store, args: Namespace) -> View:
    return store.select(*args.columns) if args.columns else store


def _renames(args: Namespace) -> dict[str, str]:
    renames: dict[str, str] = {}
    for old, new in args.rename:
        if renames.setdefault(old, new) != new:
            raise ArgumentError(f"--rename gives {old!r} two names: {renames[old]!r} and {new!r}")
    return renames


def _fill(views: list[View], args: Namespace) -> dict[str, list[str]]:
    """The options --fill by column. One that names no column is for all the others."""
    given = (text.rpartition("=") for text in args.fill)
    by_path = {path: rules.split(",") for path, _, rules in given}
    names = {name: None for view in views for name in view.schema}
    return rules_by_column(by_path.pop("", None), names) | rules_by_column(by_path, names)


def _file_report(file: str | Path) -> Report:
    return Report({"path": str(file)}, lambda: f"Wrote {file}")


def set_attrs(args: Namespace) -> Report:
    """Set episodes' attributes from a CSV file, whose column `episode` has the ids.

    Every other column is an attribute. All are set in one commit.

    The file is UTF-8, unless --encoding names another. Its delimiter is a comma,
    semicolon, tab or |, whichever the header uses. Empty rows, a title above the
    header and spaces around a cell are ignored.

    Each column gets one type, which the command prints:
    - Flags, if it has TRUE and FALSE in any case, or WAHR, FAUX and the like.
    - Numbers, with a decimal point or comma. If 1,234 could mean either and no
      other number settles it, give --decimal.
    - Text, if it has a code such as 007, if --text names it, or if the attribute
      is text already. Dates and everything else are text too.
    - JSON, if the attribute holds lists or mappings. So a file from
      `episodes().to_csv()` can be read back unchanged.

    These cells leave an attribute as it is:
    - An empty cell.
    - NA, n/a, null or None among numbers or flags. Among texts, these are text.
    - A text that differs from the stored one only in outer spaces or line ends.

    The file is refused if an id is unknown or repeated. It is also refused if at
    least half of a column's cells are numbers or flags, and the others are not.
    """
    store = open_store(args, "a")
    with storage_errors(f"read {args.file}"):
        data = Path(args.file).read_bytes()
    sheet = Sheet(args.file, data, cli_labels.ID, args.encoding, has_options=True)
    frame = cli_labels.as_attributes(sheet, store.episodes(), args.text, args.decimal)
    store.set_attrs(frame)
    header, rows = ["attribute", "holds", "episodes"], cli_labels.summarize(frame)
    records = [dict(zip(header, row, strict=True)) for row in rows]
    return summary_report(store, f"\n\n{table(header, rows)}", attributes=records)


def set_task(args: Namespace) -> Report:
    """Correct the column `task` of some episodes."""
    store = open_store(args, "a")
    store.set_values({episode: {"task": args.task} for episode in args.ids})
    done = {"task": args.task, "episodes": sorted(set(args.ids))}
    return Report(
        done, lambda: f"Set the task of {format_names(done['episodes'])} to {args.task!r}"
    )


def delete(args: Namespace) -> Report:
    """Remove episodes."""
    store = open_store(args, "a")
    store.delete(args.ids)
    return summary_report(store)


def tag(args: Namespace) -> Report:
    """List the tags; or keep the store as it is now under a name."""
    if args.name is not None and args.remove is not None:
        raise ArgumentError("either make a tag or --remove one")
    only_lists = args.name is None and args.remove is None
    store = open_store(args, "r" if only_lists else "a")
    if args.remove is not None:
        store.untag(args.remove)
    elif args.name is not None:
        store.tag(args.name)
    tags = store.tags
    return Report(tags, lambda: table(["tag", "commit"], list(tags.items())))


def history(args: Namespace) -> Report:
    """A row for each commit that the log still has, and for each tag."""
    store = open_store(args)
    commits = store.history()
    commits = commits[commits.number <= commit_number(store)]
    commits = commits.assign(time=commits.time.dt.strftime("%Y-%m-%dT%H:%M:%SZ"))
    records = commits.to_dict("records")
    rows = [list((record | {"tags": ", ".join(record["tags"])}).values()) for record in records]
    return Report(records, lambda: table(list(commits.columns), rows))


def restore(args: Namespace) -> Report:
    """Bring back a version, as a new commit.

    Later episodes and edits are taken away. Tag first, if you may want them back.
    """
    store = open_store(args, "a")
    store.restore(parse_version(store, args.version))
    replaced = commit_number(store) - 1
    return summary_report(store, f". It takes the place of commit {replaced}", replaced=replaced)
