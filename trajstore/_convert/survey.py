"""Makes the plan of an import, from what its reader found and from a look at its episodes."""

from contextlib import closing
from typing import Any, NamedTuple

from trajstore._columns.schema import Column, is_under
from trajstore._convert import fitting
from trajstore._convert.import_plan import ImportPlan
from trajstore._convert.import_source import ImportSource, Preview
from trajstore._convert.reader import EmptyEpisodeError, OpenFiles
from trajstore._display import format_count, keyword
from trajstore.errors import ArgumentError, CorruptionError, MissingFileError, SchemaError

_FIRST_EPISODES = 5
_FIRST_BYTES = 16 << 20
"""No further episode is read for its length alone, once those before it take this much."""
_FIRST_OF_SKIPPING = 16
_MAX_VARIANTS = 16


class _Variant(NamedTuple):
    """The episodes that have exactly the same columns."""

    schema: dict[str, Column]
    numbers: list[int]
    description: Preview
    """The preview of the first of these episodes, without its rows."""
    attributes: list[str]


def make_plan(source: ImportSource, *, is_stream: bool = False) -> ImportPlan:
    """Plan the import, and bind `source` to the result.

    With `missing="skip"` the columns are those that the most episodes fit. To find them, an import
    reads all of a local source. Otherwise the first episodes tell, and a glance at the others.
    """
    survey = _Survey(source)
    reads_all = source.skips and source.reader.location.is_local and not is_stream
    reads_all |= source.reader.has_topics  # Such a reader has read all its files already.
    with closing(OpenFiles()) as files:
        for number in range(source.count):
            survey.add(number, files)
            if not reads_all and survey.has_seen_enough:
                break
        may_be_odd = source.reader.has_odd_episodes or source.encodings.optional
        if may_be_odd and source.reader.location.is_local and not is_stream:
            survey.add_odd_ones(range(number + 1, source.count), files)
        chosen = survey.choose(files)
    if source.skips:
        source.schema = chosen.schema
    return survey.plan(chosen)


class _Survey:
    def __init__(self, source: ImportSource) -> None:
        self._source = source
        self._variants: dict[frozenset[Any], _Variant] = {}
        self._lengths: dict[int, list[int]] = {}
        self._left_out: dict[int, str] = {}
        self._size = 0

    @property
    def has_seen_enough(self) -> bool:
        if self._source.skips:
            return len(self._lengths) >= _FIRST_OF_SKIPPING
        return len(self._lengths) >= _FIRST_EPISODES or self._size > _FIRST_BYTES

    def add(self, number: int, files: OpenFiles) -> None:
        source = self._source
        try:
            preview = source.preview(number, files)
            schema = fitting.schema_of(preview.episodes[0], source.encodings)
        except (MissingFileError, CorruptionError, SchemaError) as error:
            if not source.skips and not isinstance(error, EmptyEpisodeError):
                raise source.with_advice(error, number) from None
            self._left_out[number] = str(error)
            return
        self._lengths[number] = [episode.length for episode in preview.episodes]
        self._size += sum(map(fitting.weight, preview.episodes))
        if (key := frozenset(schema.items())) not in self._variants:
            attributes = list(preview.episodes[0].attrs)
            self._variants[key] = _Variant(schema, [], preview._replace(episodes=[]), attributes)
        self._variants[key].numbers.append(number)

    def add_odd_ones(self, numbers: range, files: OpenFiles) -> None:
        """Glance at further episodes, and read those that have a fault or look unlike the rest."""
        if not numbers:
            return
        known = {self._source.glance(x.numbers[0], files) for x in self._variants.values()}
        for number in numbers:
            if (look := self._source.glance(number, files)) is None or look not in known:
                known.add(look)
                self.add(number, files)
                self._lengths.pop(number, None)  # It is not among the first.

    def choose(self, files: OpenFiles) -> _Variant:
        """The variant that gives the store its columns. Episodes that do not fit are left out."""
        source, variants = self._source, list(self._variants.values())
        if not variants:
            number, why = next(iter(self._left_out.items()))
            raise ArgumentError(
                f"no episode of {source.reader.location} can be taken. Episode {number}: {why}"
            )
        if len(variants) == 1:
            return variants[0]
        variants = _with_all_optional(variants)
        by_size = sorted(variants, key=lambda variant: -len(variant.numbers))
        candidates = by_size[:_MAX_VARIANTS] if source.skips else variants[:1]
        misfits: list[dict[int, str]] = [{} for _ in candidates]
        for variant in variants:
            episode = source.preview(variant.numbers[0], files).episodes[0]
            for candidate, its_misfits in zip(candidates, misfits, strict=True):
                try:
                    fitting.conform(episode, candidate.schema, source.encodings)
                except SchemaError as error:
                    if not source.skips:
                        raise source.with_advice(error, variant.numbers[0]) from None
                    its_misfits |= dict.fromkeys(variant.numbers, str(error))
        best = min(range(len(candidates)), key=lambda at: len(misfits[at]))
        self._left_out |= misfits[best]
        return candidates[best]

    def plan(self, chosen: _Variant) -> ImportPlan:
        source, reader, description = self._source, self._source.reader, chosen.description
        taken = [x for number, x in self._lengths.items() if number not in self._left_out]
        next_values = source.next_values if description.has_next_values else None
        cuts = next_values.cuts if next_values else {}
        num_cuts = sum(count for number, count in cuts.items() if number not in self._left_out)
        columns = {
            name: {
                "source": description.origins.get(name, name),
                "holds": str(column),
                "final": column.final,
            }
            for name, column in chosen.schema.items()
        }
        left_out = reader.left_out | description.left_out
        left_out |= {f"episode {number}": why for number, why in sorted(self._left_out.items())}
        if source.count < reader.count:
            rest = format_count(reader.count - source.count, "episode")
            left_out[f"the last {rest}"] = "not asked for"
        decisions = [*reader.decisions, *(next_values.decisions if next_values else ())]
        decisions += self._check_optional(chosen)
        source.told.update(description.notices)
        return ImportPlan(
            source=repr(reader.location),
            format=source.format,
            episodes=source.count - len(self._left_out) + num_cuts,
            lengths=[length for lengths in taken for length in lengths][:_FIRST_EPISODES],
            ends=reader.ends,
            columns=columns,
            attributes=chosen.attributes,
            left_out=left_out,
            decisions=[*decisions, *description.notices],
            topics=reader.topics,
        )

    def _check_optional(self, chosen: _Variant) -> list[str]:
        """A sentence on the `optional` paths that match no column. A source's name is refused."""
        asked = [x for x in self._source.encodings.optional if not x.startswith("next/")]
        unmatched = [x for x in asked if not any(is_under(name, x) for name in chosen.schema)]
        for name, origin in chosen.description.origins.items():
            if name in chosen.schema and (path := origin.partition(", ")[0]) in unmatched:
                raise ArgumentError(
                    f"{keyword('optional')} takes names in the store, where {path!r} is {name!r}"
                )
        return [f"No value was found for the optional {path!r}." for path in unmatched]


def _with_all_optional(variants: list[_Variant]) -> list[_Variant]:
    """Each variant, with the optional columns of the others too. The most usual type counts."""
    columns, origins = dict[str, Column](), dict[str, str]()
    for variant in sorted(variants, key=lambda variant: -len(variant.numbers)):
        for name, column in variant.schema.items():
            if column.optional and name not in columns:
                columns[name], origins[name] = column, variant.description.origins.get(name, name)
    return [
        x._replace(
            schema=x.schema | {name: columns[name] for name in columns if name not in x.schema},
            description=x.description._replace(origins={**origins, **x.description.origins}),
        )
        for x in variants
    ]
