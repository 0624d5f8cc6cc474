"""The commands that edit a store, and keep its versions. Each docstring is a command's help."""

from argparse import Namespace
from pathlib import Path

from trajstore._app import labels
from trajstore._app.report import Report, table
from trajstore._app.stores import commit_number, opened, summed_up, version_named
from trajstore._convert.csv_file import Sheet
from trajstore.errors import ArgumentError, storage_errors


def set_attrs(args: Namespace) -> Report:
    """Set episodes' attributes from a CSV file, whose column `episode` has the ids."""
    store = opened(args, "a")
    with storage_errors(f"read {args.file}"):
        data = Path(args.file).read_bytes()
    sheet = Sheet(args.file, data, labels.ID, args.encoding, has_options=True)
    frame = labels.as_attributes(sheet, store.episodes(), args.text, args.decimal)
    store.set_attrs(frame)
    header, rows = ["attribute", "holds", "episodes"], labels.summarize(frame)
    records = [dict(zip(header, row, strict=True)) for row in rows]
    return summed_up(store, f"\n\n{table(header, rows)}", attributes=records)


def delete(args: Namespace) -> Report:
    """Remove episodes."""
    store = opened(args, "a")
    store.delete(args.ids)
    return summed_up(store)


def tag(args: Namespace) -> Report:
    """List the tags; or keep the store as it is now under a name."""
    if args.name is not None and args.remove is not None:
        raise ArgumentError("either make a tag or --remove one")
    only_lists = args.name is None and args.remove is None
    store = opened(args, "r" if only_lists else "a")
    if args.remove is not None:
        store.untag(args.remove)
    elif args.name is not None:
        store.tag(args.name)
    tags = store.tags
    return Report(tags, lambda: table(["tag", "commit"], list(tags.items())))


def history(args: Namespace) -> Report:
    """A row for each commit that the log still has, and for each tag."""
    store = opened(args)
    commits = store.history()
    commits = commits[commits.number <= commit_number(store)]
    commits = commits.assign(time=commits.time.dt.strftime("%Y-%m-%dT%H:%M:%SZ"))
    records = commits.to_dict("records")
    rows = [list((record | {"tags": ", ".join(record["tags"])}).values()) for record in records]
    return Report(records, lambda: table(list(commits.columns), rows))


def restore(args: Namespace) -> Report:
    """Bring back a version, as a new commit."""
    store = opened(args, "a")
    store.restore(version_named(store, args.version))
    replaced = commit_number(store) - 1
    return summed_up(store, f". It takes the place of commit {replaced}", replaced=replaced)
