"""The commands of `trajstore`. Each one's docstring is its help."""

import json
import shlex
from argparse import Namespace
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import numpy as np

import trajstore
from trajstore import Store, View
from trajstore._app import cli_labels, pictures
from trajstore._app.cli_report import Report, table
from trajstore._columns.kinds import kind_of
from trajstore._convert.csv_file import Sheet
from trajstore._convert.export import new_path
from trajstore._convert.lerobot.link import write_link
from trajstore._display import format_bytes, format_names, truncate
from trajstore._format.metadata import PLAN
from trajstore._read.sizes import sizes
from trajstore._read.verify import verify as verify_store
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
    path, episodes, steps, stored = summary(store).values()
    counts = f"{episodes:,} episodes, {steps:,} steps"
    return f"{truncate(path, 1000)}: {counts}, {format_bytes(stored)} stored"


def summary_report(store: Store, remark: str = "", **details: Any) -> Report:
    """A report of the store's summary. `remark` is added to the text, and `details` to JSON."""
    return Report(summary(store) | details, lambda: summary_line(store) + remark)


EXPORTS = ("lerobot", "minari", "zarr", "parquet")

_MAX_ELEMENTS = 32


def info(args: Namespace) -> Report:
    """Columns, shapes, encodings and sizes; metadata and tags."""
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
    """A row for each episode: length, reward and attributes."""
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
    for name, values in statistics.items():
        elements = list(np.ndindex(np.shape(values["mean"])))
        shown = elements if args.columns or len(elements) <= _MAX_ELEMENTS else elements[:3]
        names = values.get("names") or [",".join(map(str, element)) for element in shown]
        for element, element_name in zip(shown, names, strict=False):
            label = f"{name}[{element_name}]" if element else name
            rows.append([label, *(values[key][element].item() for key in keys)])
        if len(shown) < len(elements):
            rows.append([f"{name}: name it for all {len(elements):,}", *[None] * len(keys)])
    return Report(statistics, lambda: table(["column", *keys], rows))


def show(args: Namespace) -> Report:
    """Draw the store, or one episode; or make a video of one."""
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
    """Look through the episodes in a browser and, with --edit, curate them."""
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
    options = {key: getattr(args, key) for key in [*keys, "exclude", "episode_by"]}
    options |= {"rename": dict(args.rename), "encodings": encodings}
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
        view.to_lerobot(args.dest, **options)
    elif options:
        raise ArgumentError(f"--{next(iter(options))} is for --format lerobot, not {format}")
    else:
        writers = {"minari": view.to_minari, "zarr": view.to_zarr, "parquet": view.to_parquet}
        writers[format](args.dest)
    return _file_report(args.dest)


def link(args: Namespace) -> Report:
    """Make a LeRobot dataset that reads its steps from the store, for lerobot-train."""
    store = open_store(args, disk_cache=args.disk_cache, disk_cache_bytes=args.disk_cache_bytes)
    view = _select_columns(store, args)
    if args.size:
        cameras = [name for name, column in view.schema.items() if kind_of(column).has_files]
        if not cameras:
            raise ArgumentError("--size is for image columns, and there is none")
        view = view.resized(dict.fromkeys(cameras, args.size))
    write_link(view._selection, args.dest, args.fps)
    train = shlex.join(
        [
            "lerobot-train",
            "--dataset.repo_id=local/link",
            f"--dataset.root={args.dest}",
            "--dataset.discover_packages_path=trajstore.lerobot",
        ]
    )
    return Report({"path": args.dest}, lambda: f"Wrote {args.dest}. Train on it with:\n{train} ...")


def copy(args: Namespace) -> Report:
    """Copy a store, also while it is written; or some of it."""
    store = open_store(args)
    view = _select_columns(store, args)
    if args.skip_damaged and (problems := _problems_of(view)):
        lost = [episode for problem in problems for episode in problem.episodes]
        view = view.filter(ids=np.setdiff1d(view.episode_ids, np.array(lost, np.int64)))
    copied = view.copy(args.dest, storage_options=args.storage_options)
    left_out = len(store) - len(view)
    return summary_report(copied, f", without {left_out:,} damaged episodes" if left_out else "")


def _problems_of(view: View) -> list[trajstore.Problem]:
    """As `Store.verify`, but damage in a column that `view` lacks costs no episode."""
    source, state = view._selection.source, view._selection.state
    with storage_errors(f"verify {source.storage.url}"):
        return verify_store(source, set(map(state.key_of, view.schema)))


def compact(args: Namespace) -> Report:
    """Merge small files, and drop the rows of deleted episodes."""
    store = open_store(args, "a")
    store.compact()
    return summary_report(store)


def vacuum(args: Namespace) -> Report:
    """Delete the files that the store no longer needs."""
    store = open_store(args, "a")
    store.vacuum()
    return summary_report(store)


def _select_columns(store: Store, args: Namespace) -> View:
    return store.select(*args.columns) if args.columns else store


def _file_report(file: str | Path) -> Report:
    return Report({"path": str(file)}, lambda: f"Wrote {file}")


def set_attrs(args: Namespace) -> Report:
    """Set episodes' attributes from a CSV file, whose column `episode` has the ids."""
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
    """Bring back a version, as a new commit."""
    store = open_store(args, "a")
    store.restore(parse_version(store, args.version))
    replaced = commit_number(store) - 1
    return summary_report(store, f". It takes the place of commit {replaced}", replaced=replaced)
