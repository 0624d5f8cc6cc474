"""`View` and `Store`: the public signatures and contracts. The packages below do the work."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, Self

from trajstore._arrays import Ints
from trajstore._columns.encodings import Encodings
from trajstore._columns.schema import Column
from trajstore._convert import arrow_tables, minari, zarr_buffer
from trajstore._convert.lerobot import exporter
from trajstore._read import selection, step_table, views
from trajstore._read.gaps import Fill
from trajstore._read.selection import Selection
from trajstore._read.source import Source
from trajstore._read.stats import stats
from trajstore._read.stored_episode import StoredEpisode
from trajstore._read.verify import Problem, verify
from trajstore._storage import Storage
from trajstore._storage.location import PathLike
from trajstore._write import edits, jobs, new_stores, value_edits
from trajstore._write.handle import Handle
from trajstore._write.reset_rows import Autoreset
from trajstore._write.writer import Writer
from trajstore.episode import Episode, read_only
from trajstore.errors import run_with_note

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa


class View:
    """Some episodes and columns of a store, as they were when the view was made.

    A view copies nothing and reads as a store does. It is picklable, and safe to read from many
    threads. Get one from `select`, `drop`, `filter` or `split`. In a notebook, it shows as a table.
    """

    def __init__(self, selection: Selection) -> None:
        self._selection = selection

    @property
    def schema(self) -> Mapping[str, Column]:
        """The columns by name. Empty until the store has had data."""
        return MappingProxyType(self._selection.schema)

    @property
    def metadata(self) -> dict[str, Any]:
        """What describes the whole store. It is read-only: `Store.set_metadata` changes it."""
        return read_only(self._selection.state.settings.metadata, "call store.set_metadata")

    @property
    def episode_ids(self) -> Ints:
        """The ids, rising."""
        return views.episode_ids(self._selection)

    @property
    def num_steps(self) -> int:
        """The steps of all its episodes."""
        return self._selection.num_steps

    def __len__(self) -> int:
        return self._selection.num_episodes

    def __contains__(self, episode_id: object) -> bool:
        return views.has_episode(self._selection, episode_id)

    def __getitem__(self, episode_id: int) -> Episode:
        """The episode with that id. Its columns are read when they are asked for."""
        return views.episode(self._selection, episode_id)

    def __iter__(self) -> Iterator[Episode]:
        """The episodes, in the order of their ids.

        If a loop reads the same column of many short episodes, that column is read 4 MiB ahead.
        """
        return StoredEpisode.each(self._selection, 1)

    def __reversed__(self) -> Iterator[Episode]:
        return StoredEpisode.each(self._selection, -1)

    def __repr__(self) -> str:
        return views.as_text(type(self).__name__, self._selection)

    def _repr_html_(self) -> str:
        return views.as_html(type(self).__name__, self._selection)

    def refresh(self) -> Self:
        """Catch up with the store, applying the same filters again. Returns itself.

        A filter's function gets the whole table again. In a split, each new episode goes to one
        side, and no old episode moves. An unpickled view cannot be refreshed if it was filtered
        with a lambda.
        """
        self._selection = self._selection.refreshed()
        return self

    # Narrower views.

    def select(self, *columns: str) -> "View":
        """A view of these columns alone. A path selects everything under it.

        Args:
            columns: Names or paths, in the order that the view should have.
        """
        return View(views.with_columns(self._selection, columns, keep=True))

    def drop(self, *columns: str) -> "View":
        """A view without these columns.

        Args:
            columns: Names, or paths with all that is under them.
        """
        return View(views.with_columns(self._selection, columns, keep=False))

    def encoded(self, *columns: str) -> "View":
        """A view that gives these image columns, by default all, as JPEG or PNG files in bytes.

        Each file holds the pixels that a read gives. Frames of a video, and of a column with `bgr`,
        are therefore decoded and given as new PNG files, which is slow. In a batch, the files come
        as `[B][length]` lists. A resized column has no files.

        Args:
            columns: Names, or paths with all that is under them.
        """
        return View(selection.encoded(self._selection, columns))

    def resized(self, sizes: Mapping[str, tuple[int, int]]) -> "View":
        """A view whose frames are scaled as they are decoded.

        Colours are blended, with antialiasing. Depth, which is any image that is not uint8, takes
        the nearest pixel. `copy` and `map` store a resized image column as PNG by default.

        Args:
            sizes: The (height, width) for some columns of frames, or for all under a path. Those
                are image columns, and tensors of `[H, W]`, `[H, W, C]` or `[C, H, W]`.
        """
        return View(selection.resized(self._selection, sizes))

    def renamed(self, names: Mapping[str, str]) -> "View":
        """A view whose columns have other names. The metadata's `names` and `depth` follow.

        Two columns can swap names. If the view has signals, their clock `time` keeps its name.

        Args:
            names: The new name for each old one. A path takes along all that is under it.
        """
        return View(selection.renamed(self._selection, names))

    def filter(
        self,
        predicate: "Callable[[pd.DataFrame], Any] | None" = None,
        *,
        ids: Iterable[int] | None = None,
    ) -> "View":
        """A view of the episodes with these `ids`, or for which `predicate(episodes())` is true."""
        return View(views.filtered(self._selection, predicate, ids))

    def split(self, fraction: float, seed: int = 0, stable: bool = True) -> tuple["View", "View"]:
        """Two views: a random `fraction` of the episodes, and the rest.

        An episode's side depends only on its id, the fraction and the seed. So a run that restarts
        on a larger store never trains on an earlier validation episode. A side can be split again
        with the same seed. `map`, `merge` and a view's `copy` give new ids, so split before them.

        Consecutive ids are shared out to within a few episodes, and the ids 0 and 1 always fall on
        different sides. Ids that a filter has picked get their shares only on average, so a side
        of a small filtered view may be empty.

        Args:
            seed: The same seed gives the same sides.
            stable: With False, the shares are exact and neither side is empty. But a new split
                after the episodes have changed then moves some of them to the other side.
        """
        first, second = views.split(self._selection, fraction, seed, stable)
        return View(first), View(second)

    # Tables and statistics.

    def episodes(self) -> "pd.DataFrame":
        """A row an episode, by id: `length`, `complete`, `start`, `total_reward`, attributes.

        `complete` says that the episode has ended. A `start` above 0 says that it has lost its
        first steps. `total_reward` is the float64 sum of the scalar column `reward` over the stored
        steps. An attribute with one of these four names gets the prefix `attrs.`.

        The table comes from the log, and usually reads no steps. After `reward` has been added,
        replaced or renamed, that column has to be read, until the next compaction.
        """
        return self._selection.table()

    def stats(
        self,
        columns: str | Iterable[str] | None = None,
        quantiles: Iterable[float] = (0.01, 0.5, 0.99),
    ) -> dict[str, dict[str, Any]]:
        """For each numeric column: `mean`, `std`, `min`, `max`, `q01` and so on, by element.

        They are float64, over all steps, and leave out the NaNs, which `nans` counts. A quantile's
        rank is off by at most `rank_error` of the values. Images count only if named, by channel.
        `normalize` and `eps` tell `Normalize` whether to take the column, and its precision.
        An optional column leaves out the steps that lack it, which `absent` counts. A signal counts
        as steps read it, so a sample counts once for each such step. Final values and `list`
        columns are left out. `std` is the population's, and `names` has the elements' names.

        A column may have up to 16,384 elements. With up to 64, quantiles are exact up to 65,536
        steps, and with more up to at least 512. For a billion steps, `rank_error` stays under 0.03%
        with 64 elements, and under 0.3% with 512, unless most values are NaN.

        An image's channels are its last axis if that has at most 4 elements, or else the third
        from the end if that has at most 16. A point cloud has its channels last.

        Args:
            columns: Names, or paths with all that is under them. By default, all numbers but
                images.
            quantiles: Fractions from 0 to 1.
        """
        return stats(self._selection, columns, quantiles)

    def quality(self) -> "pd.DataFrame":
        """A row an episode, by id: measures of its movement, and flags for what deserves a look.

        It reads every column of numbers or of float images, and about 16 frames of each episode
        from each camera. The table's `attrs["unchecked"]` lists sentences that say what was not
        checked. A measure is NaN if the episode has no values for it.

        | measure | meaning |
        |---|---|
        | `length` | The number of steps |
        | `movement` | The mean change from one step to the next |
        | `idle_steps` | The steps before any column is 0.05 away from its first value |
        | `largest_jump` | The largest change of float actions, without switches such as a gripper |
        | `action_change` | The mean change of the same actions |
        | `nans` | The number of NaN and infinite values, also in depth and in final values |
        | `frozen_share` | A camera's longest freeze, or all its black frames, as a share of steps |

        | flag | is raised if |
        |---|---|
        | `unusual_length` | The log of the length is 3.5 robust deviations from its task's median |
        | `little_movement` | Nothing moves, or `movement` is under a fifth of the median |
        | `action_jump` | `largest_jump` is 8 times `action_change`, and 3 times the view's median |
        | `has_nan` | `nans` is not zero |
        | `frozen_camera` | `frozen_share` is a quarter or more |
        | `idle_beginning` | Movement begins after at least 10 steps and a tenth of the episode |
        | `flagged` | Any other flag is raised |

        - Movement is measured in the numeric columns whose names begin with `action`, `obs` or
          `state`. Without those, it is measured in all but counters, rewards and end flags.
        - Changes are in units of a column's spread. That is the norm of its elements' standard
          deviations, in a sample of up to 64 episodes.
        - Outside actions, a sensor's noise is no movement, and neither is an element that rises
          steadily like a clock.
        - Absent values are left out. If two values are 5 steps apart, a fifth of their difference
          counts as the change of one step.
        - Lengths are compared among 3 or more complete episodes of one task. An unusual length
          differs from their median by a factor of at least 1.42.
        - A freeze lasts at least 3 steps. One that is under a fifth of the episode can be missed.
          Frames count as equal within a few grey levels, so a still scene looks frozen too.
          A freeze during an idle beginning does not count. Black stretches are measured between
          the 16 frames, so their sum is too low.
        - Some datasets fill a missing camera with zeros. If one of several cameras begins so in
          over three quarters of the episodes, it is not checked in those where it stays so.
        """
        from trajstore._read.quality import quality

        return quality(self._selection)

    def to_pandas(
        self, columns: str | Iterable[str] | None = None, *, attrs: str | Iterable[str] = ()
    ) -> "pd.DataFrame":
        """A row a step, indexed by (episode, step). Images are left out unless named.

        If the table cannot fit in memory, this raises `TooLargeError` before it reads the steps.

        - A tensor of up to 128 elements gets a column for each, such as `action[0]` or `pose[1,2]`.
          With the metadata's `names`, that is `action[grip]`. A larger tensor is an array a cell.
        - bfloat16 becomes float32. Other values keep their types.
        - An absent value is NaN, NaT or None. Optional integers and bools get nullable dtypes, such
          as `Int64`. A signal gives the value that each step reads.

        Args:
            columns: Names, or paths with all that is under them.
            attrs: Attributes to add as columns, with each episode's value at all its steps. An
                attribute whose name is taken gets the prefix `attrs.`.
        """
        return step_table.step_table(self._selection, columns, attrs)

    def to_arrow(
        self, columns: str | Iterable[str] | None = None, *, attrs: str | Iterable[str] = ()
    ) -> "pa.RecordBatchReader":
        """The table of `to_pandas` as a stream, which needs little memory whatever its size.

        The stream can be read once. A batch has about 16 MB. Its first columns are `episode` and
        `step`. If the store has a column of such a name, they are `_episode` or `_step`.

        - A tensor of over 128 elements is a list. The list has a fixed size unless the column is
          optional.
        - A complex number is a struct of `real` and `imag`. Times are `timestamp` or `duration`.
        - An absent value and NaT are null.
        - A JSON column is JSON text, as is an attribute that holds lists, mappings or mixed types.
        - A column of objects is refused.

        Args:
            columns, attrs: As for `to_pandas`.
        """
        return step_table.step_stream(self._selection, columns, attrs)

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        """A new stream of `to_arrow()`, so that DuckDB, polars and pyarrow take a view as a table.

        In this stream float16 is float32, which DuckDB can read.

        Args:
            requested_schema: As Arrow's PyCapsule interface defines it.
        """
        return step_table.without_half_floats(self.to_arrow()).__arrow_c_stream__(requested_schema)

    # New stores, and exports.

    def map(
        self,
        fn: Callable[[Episode], Any],
        dest: PathLike,
        *,
        max_steps: int | None = None,
        encodings: Mapping[str, Any] | None = None,
        optional: str | Iterable[str] | None = None,
        signals: Mapping[str, float | None] | None = None,
        workers: int | Literal["ray"] = 1,
        storage_options: Mapping[str, Any] | None = None,
        resume: bool = False,
    ) -> "Store":
        """Make a new store of what `fn` returns for each episode, in order, and open it to read.

        If it stops, `dest` does not open. The next call begins anew, unless it has `resume=True`.
        With one worker, a kill loses at most 64 MiB or 30 seconds of work.

        The new store gets the view's metadata. `fps` stays for results of the same length, and for
        slices `[a:b]`. A slice `[::n]` divides it by n, and any other change of length removes it.
        A result of the same length keeps its steps' numbers, and any other starts at step 0.

        A column is read only if `fn` asks for it or returns it. Frames keep their files or video,
        and optional columns their gaps and samples, if `fn` returns them whole or sliced along
        time, under any name. Frames that `fn` changes in place are stored as PNG. Any other array,
        even `np.asarray(frames)`, is new data. To pick frames by a mask and keep their files, map
        over `encoded()` and name the column in `encodings`. If `fn` reads a column with absent
        steps and returns new columns, it must call `episode.present` for that column.

        Args:
            fn: Returns a mapping, which keeps the attributes, and the final values of the columns
                that it passes on unchanged; an `Episode`, which has its own; a list or generator
                of those; or None.
            dest: The folder or URL of the new store. Nothing is ever overwritten.
            max_steps: Take whole episodes until they have this many steps.
            encodings: As for `open`. The source's are not inherited.
            optional, signals: As for `open`, beside what this store has declared. A signal that
                `optional` names has a value a step in the new store.
            workers: The number of processes, or "ray" for the cluster that Ray is connected to.
                The first episode fixes the columns, and is always mapped in the calling process.
            storage_options: For fsspec, if `dest` is a URL.
            resume: Keep the episodes of an unfinished `dest`, and map only the rest. Pass this
                only if `fn` would give those episodes again.
        """
        target = jobs.Target.of(dest, storage_options, encodings, workers)
        new = new_stores.mapped(self._selection, fn, target, max_steps, optional, signals, resume)
        return store_from_job(*new, "run the call again with resume=True")

    def copy(self, dest: PathLike, *, storage_options: Mapping[str, Any] | None = None) -> "Store":
        """Make a new store of these episodes and columns, numbered from 0, and open it to read.

        The copy keeps the steps' numbers, the encodings and the metadata, and changes no value.

        Args:
            dest: The folder or URL of the new store. Nothing is ever overwritten.
            storage_options: For fsspec, if `dest` is a URL.
        """
        return store_from_job(*new_stores.copy_of_view(self._selection, dest, storage_options))

    def to_parquet(
        self, dest: PathLike, *, fill: Fill = None, attrs: str | Iterable[str] = ()
    ) -> None:
        """Write the table of `to_arrow`, with every column, to a new file.

        Images are written as their JPEG or PNG files, and a video's frames as PNG. A column with
        final values gets its next values too, as `next/<column>`; or as `_next/<column>`, if the
        store has columns under `next`. Frames that are resized, or stored with `bgr`, are written
        as pixels. What is left out is logged.

        Args:
            dest: A path on a disk, where nothing is yet.
            fill: As for `to_lerobot`. Absent values that it does not cover are nulls.
            attrs: As for `to_pandas`.
        """
        arrow_tables.to_parquet(self._selection, dest, fill, attrs)

    def to_zarr(self, dest: PathLike, *, fill: Fill = None) -> None:
        """Write a new Zarr group of `data/<column>`, `final/<column>` and `meta/episode_ends`.

        It is Zarr v2, as diffusion_policy reads it. Each `/` in a name becomes `_`, and images are
        decoded. What the format cannot hold is logged, or refused.

        Args:
            dest: A path on a disk, where nothing is yet.
            fill: As for `to_lerobot`.
        """
        zarr_buffer.to_zarr(self._selection, dest, fill)

    def to_lerobot(
        self, dest: PathLike, fps: float | None = None, version: str = "3.0", *, fill: Fill = None
    ) -> None:
        """Write a new LeRobot dataset. Video is copied, and no frame loses detail.

        What the format cannot hold is logged, or refused. Of the metadata, `fps`, `robot_type`,
        `names`, `subtasks` and `tools` are written. Attributes become columns of `meta/episodes`.
        The files keep each dtype, but `LeRobotDataset` gives float64 as float32.

        Each step's task is the first of the text columns `task`, `language_instruction` and
        `observation/natural_language_instruction`, or else an attribute of such a name. `done`
        becomes `next.done`, and a `terminated` beside it `next.terminated`. `timestamp` and
        LeRobot's index columns are computed; a stored one with other values is kept as
        `source_timestamp` and so on. A column of the shape `[1]` becomes a scalar. An import turns
        the dots of a name back into slashes only under `observation` and `action`.

        JPEG and PNG files are kept, and uint8 tensors `[height, width, 1 or 3]` become PNG. Depth
        becomes PNG or TIFF. LeRobot converts depth's unit only if the metadata has its
        `depth_unit`. Version 2.1 has depth as float32 TIFF, and annotations as JSON text.

        `meta/stats.json` covers all steps but filled ones, and 256 frames of each camera.

        Args:
            dest: A folder on a disk, where nothing is yet.
            fps: The steps in a second. By default, the `fps` of the store's metadata. It must agree
                to within a tenth with a column `timestamp` or `time`, which may count seconds,
                milliseconds, microseconds or nanoseconds. Jitter and pauses are accepted.
            version: That of the format: "3.0", or "2.1" for openpi and GR00T.
            fill: What to write where an optional column or a signal is absent: the episode's
                "previous" or "next" value, or "zeros"; a list of those to try in turn; or either
                by column or path. A gap that it does not cover is refused.
        """
        exporter.to_lerobot(self._selection, dest, fps, version, fill)

    def to_minari(self, dest: PathLike, *, fill: Fill = None) -> None:
        """Write a new Minari dataset, in a folder such as `~/.minari/datasets/name-v0`.

        It needs `observation` with final values, `action` and `reward`. Other columns become
        `infos`, and so does `done`. A missing `terminated` or `truncated` is written as all false.
        Nested columns become a `Dict`, or a `Tuple` if their keys are 0, 1 and so on. Images are
        decoded. What the format cannot hold is logged, or refused.

        The spaces come from the metadata's `observation_space` and `action_space`, given as Minari
        writes them: `{"type": "Discrete", "n": 4, "start": 0}`. Without those, each column is a
        `Box` over its dtype's whole range.

        Args:
            dest: A folder on a disk, where nothing is yet.
            fill: As for `to_lerobot`.
        """
        minari.to_minari(self._selection, dest, fill)

    def to_ray(self, *, fill: Fill = None) -> Any:
        """A lazy `ray.data.Dataset` with a row a step: `episode`, `step` and every column.

        A column that has final values gets its next values too, as `next/<column>`.

        Args:
            fill: As for `to_lerobot`. An optional column that it does not cover is zeros where it
                is absent, and has a column `_present/<column>` beside it, as in a batch.
        """
        return arrow_tables.to_ray(self._selection, fill)


class Store(View):
    """Episodes on disk, from `trajstore.open`.

    A store sees its own commits at once, and those of other handles after `refresh()`. It is
    picklable, thread-safe and fork-safe, and holds no data file open, so it need not be closed.
    """

    def __init__(self, source: Source, encodings: Encodings | None) -> None:
        self._source, self._handle = source, Handle(source, encodings)

    @property
    def _selection(self) -> Selection:
        return self._handle.selection

    @_selection.setter
    def _selection(self, selection: Selection) -> None:
        self._handle.snapshot = selection

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_handle": copy.copy(self._handle)}  # A copy is closed separately.

    @property
    def path(self) -> str:
        """Its absolute path, or its URL."""
        return self._source.storage.url

    @property
    def capacity(self) -> int | None:
        """The most steps that the store keeps, if it has a limit."""
        return self._selection.state.settings.capacity

    # Adding episodes.

    def append(
        self,
        columns: Mapping[str, Any],
        final: Mapping[str, Any] | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> int:
        """Add one episode and return its id. It is durable when this returns.

        Args:
            columns: Nested mappings, a TensorDict, a pandas or polars DataFrame, or an Arrow table,
                with one row a step; or an `Episode`. A DataFrame's index is not stored.
            final: For some columns, usually the observation, the value after the last step.
            attrs: JSON values that describe the whole episode. Their keys may differ between
                episodes. Tuples and arrays come back as lists.
        """
        return self._handle.append(columns, final, attrs)

    def extend(self, episodes: Iterable[Mapping[str, Any]]) -> list[int]:
        """Add many episodes, each a mapping or an `Episode`, in bounded memory. Returns their ids.

        A list is checked whole before any of it is written. An iterator cannot be read twice, so
        if it raises or yields a bad episode, the episodes before that are kept.

        Args:
            episodes: Any iterable, such as a generator, a view or a stream; or a TensorDict of
                the shape `[episodes, steps]`. Up to 64 MiB of raw data go into each file.
        """
        return self._handle.extend(episodes)

    def writer(
        self,
        num_envs: int | Sequence[int] | None = None,
        flush_seconds: float | None = 5,
        *,
        autoreset: Autoreset = None,
    ) -> Writer:
        """A writer that takes steps as they come.

        Args:
            num_envs: The leading axes of each step: None for none, an int, or a shape.
            flush_seconds: How long a step may wait before its commit begins. With None, it waits
                for `flush()` or until 64 MiB have gathered. Each commit begins a new keyframe, so
                very frequent commits make video larger.
            autoreset: "next_step" leaves out the row after each `done`, which Gymnasium's vector
                environments spend on a reset. With "same_step" or "disabled", every row is a step.
                By default every row is a step too, but rows that look like resets are refused:
                those that follow each `done`, repeat its final values and have no reward.
                Gymnasium's `AutoresetMode` values work too. With "same_step", give
                `info["final_obs"]` as the `next` of an episode's last step.
        """
        return self._writer(num_envs, flush_seconds, autoreset)

    def _writer(self, *arguments: Any) -> Writer:
        return self._handle.writer(*arguments)

    # Edits. Each is one commit: all of it happens, or nothing.

    def delete(self, ids: int | Iterable[int]) -> None:
        """Remove episodes for good. If one is running, its later steps are dropped too.

        Args:
            ids: One id or several. If any is unknown, none is deleted.
        """
        self._handle.delete(ids)

    def set_attrs(
        self,
        attrs: "Mapping[int, Mapping[str, Any]] | pd.DataFrame | None" = None,
        drop: str | Iterable[str] = (),
    ) -> None:
        """Set or remove attributes of episodes. Those that are not named stay.

        A DataFrame may have the computed columns `length`, `complete`, `start` and `total_reward`,
        but only with their values unchanged.

        Args:
            attrs: JSON values by episode id and key; or a DataFrame that is indexed by id, where a
                gap sets nothing.
            drop: Keys to remove from the episodes in `attrs` or, without that, from all.
        """
        self._handle.edit(edits.set_attrs, self._selection, attrs, drop)

    def set_values(self, values: Mapping[int, Mapping[str, Any]]) -> None:
        """Correct columns of some episodes. Only those columns, of their files, are written.

        The values must fit the column, as in `append`. The old values stay on the disk until
        `compact()` and `vacuum()`. They are in no `copy`, unless a tag holds them.

        - One value fills the episode, and becomes the column's final value too.
        - An array with one more axis has a row for each step. If the column has final values, put
          the rows in an `Episode`, with the new final value. Lists for a column of JSON or objects
          need an `Episode` too, since a list could be one value.
        - An optional column takes a masked array or a list with None. None alone makes it absent
          in the episode. A signal takes a `Signal`.
        - `total_reward` follows `reward`, and a column `task_index` follows `task`. A text gets the
          number that it has in other steps, or a new one, so all of `task_index` is read. Setting
          `task_index` alone is refused.

        Args:
            values: By episode id, the new values of some columns.
        """
        self._handle.edit(value_edits.set_values, values)

    def set_capacity(self, capacity: int | None) -> None:
        """Change the most steps that the store keeps, and evict the oldest of any more, for good.

        Args:
            capacity: A number of steps, or None for no limit.
        """
        self._handle.set_capacity(capacity)

    def set_metadata(self, metadata: Mapping[str, Any]) -> None:
        """Describe the whole store, in up to 4 MiB of JSON.

        `fps` gives the steps in a second. `names` gives some tensor columns a name for each
        element, in C order. Those names label tables, statistics and pictures. They follow a
        renamed column, and are removed when they do not fit the column any more.

        `copy` and `map` keep the metadata. `merge` keeps the keys on which its sources agree.

        Args:
            metadata: JSON values. They are merged with the old at every level, and None removes a
                key.
        """
        self._handle.edit(edits.set_metadata, metadata)

    def trim(self, spans: Mapping[int, tuple[int | None, int | None]]) -> None:
        """Cut off the beginnings and ends of episodes. The steps that stay keep their numbers.

        An episode keeps at least one step. Its final values become the values of the step after
        its new end, and `total_reward` sums the steps that stay. Its first step keeps the sample
        of each signal that it reads. A trim changes neither `complete` nor any stored value.

        Args:
            spans: By episode id, the (start, stop) of the steps to keep. None leaves that end.
        """
        self._handle.edit(edits.trim, spans)

    def add_columns(
        self,
        fn: Callable[[Episode], Any],
        encodings: Mapping[str, Any] | None = None,
        replace: bool = False,
        workers: int | Literal["ray"] = 1,
        *,
        optional: str | Iterable[str] | None = None,
        signals: Mapping[str, float | None] | None = None,
        resume: bool = False,
    ) -> None:
        """Add what `fn` computes to each episode. If it stops, the store is unchanged.

        Only the columns that `fn` asks for are read. Episodes that are appended meanwhile are
        covered too. If a `restore` or another edit of the same column commits first, `fn` runs
        again, so that no update is lost.

        The results wait in the store's folder `scratch/`, and so take up to twice their size until
        the call ends. `vacuum()` removes what a call left there, once its process is gone or has
        been silent for an hour. One new file is written beside each data file. If that file would
        exceed 256 MiB, the data file is first rewritten as several smaller ones.

        Args:
            fn: Gets an episode, and returns the new columns, with a row for each step: a mapping,
                or an `Episode` if they have final values. It may leave out optional columns and
                signals. Absent steps are treated as in `map`.
            encodings, optional, signals: As for `open`, for the new columns.
            replace: Let a new column take the place of one of the same name. If the old column has
                final values, `fn` must return an `Episode`, with new final values or with none.
            workers: The number of processes, or "ray" for the cluster that Ray is connected to.
            resume: Keep the results of the last call that stopped, and compute only the rest. Pass
                this only if `fn` would give those results again. They are not kept if their
                episodes have changed since.
        """
        declared = Encodings.parse(encodings, optional, signals)
        self._handle.add_columns(fn, declared, replace, workers, resume)

    def mark_active(self, *, replace: bool = False) -> None:
        """Add the bool column `is_active`, for a dataset's `where`. Nothing else is written.

        It is False on the `idle_steps` that `quality` finds at an episode's beginning, if those are
        10 or more. Later pauses are not marked. Episodes that you append afterwards must have the
        column too.

        Args:
            replace: Let it take the place of a column of that name.
        """
        self._handle.mark_active(replace)

    def drop_columns(self, *columns: str) -> None:
        """Remove columns. `compact()` and `vacuum()` then free their bytes.

        A store keeps at least one column. A dropped name can be used again at once. While the
        store has signals, `time` cannot be dropped, renamed or changed.

        Args:
            columns: Names, or paths with all that is under them.
        """
        self._handle.drop_columns(columns)

    def rename_columns(self, names: Mapping[str, str]) -> None:
        """Give columns other names. A path that was declared optional stays so under its new name.

        A view knows columns by name, so call `select` or `resized` again for a renamed column.

        Args:
            names: The new name for each old one. A path takes along all that is under it.
        """
        self._handle.rename_columns(names)

    # Versions.

    @property
    def tags(self) -> dict[str, int]:
        """The number of the commit that each tag names."""
        return views.tags(self._selection)

    def tag(self, name: str) -> None:
        """Keep the store as it is now, whatever happens to it later, for `open(path, at=name)`.

        A tag copies no steps. It writes about 60 bytes for each episode, plus the attributes. It
        keeps every file that its version needs, even if the store then exceeds its capacity.

        Args:
            name: One that no tag has yet, of up to 256 characters. A store has up to 10,000 tags.
        """
        self._handle.edit(edits.tag, name)

    def untag(self, name: str) -> None:
        """Remove a tag, and delete the files that only it needed.

        Args:
            name: One of `tags`.
        """
        self._handle.edit(edits.untag, name)

    def restore(self, at: str | int) -> None:
        """Bring back a version's episodes, columns and metadata, as a new commit.

        The tags and the capacity stay as they are. The ids of episodes that it takes away are never
        used again. A version with a damaged or missing file is refused.

        Args:
            at: A tag; or a commit's number, while its files are there.
        """
        self._handle.restore(at)

    def history(self) -> "pd.DataFrame":
        """A row a commit: `number`, `time`, `action`, `episodes`, `steps` and `tags`.

        It goes back as far as the log is kept. Tagged commits are always listed.
        """
        from trajstore._read.history import history

        return history(self._source.storage)

    # Upkeep.

    def compact(self) -> None:
        """Join episodes' pieces, merge small files and drop deleted rows, all of them and now.

        Commits also compact as needed, within `append` or on a writer's thread. If that fails, the
        commit stands and the logger `trajstore` gets a warning.
        """
        self._handle.compact()

    def vacuum(self) -> None:
        """Delete every file that the store no longer needs, without waiting for older snapshots.

        If the log holds a deleted episode, or an earlier value of an attribute or of the metadata,
        the history so far is deleted too. Files that a tag needs stay.

        Without `vacuum`, a file goes with the first commit that comes 60 seconds after the file was
        last needed. It goes sooner if many files are waiting or the disk is full. Files that a
        crash left are deleted by a later commit, once they are an hour old.

        `vacuum` works on a full disk. It needs a few kB to delete what a crash left, and warns if
        it has no room to rewrite the log.
        """
        self._handle.vacuum()

    def copy(self, dest: PathLike, *, storage_options: Mapping[str, Any] | None = None) -> "Store":
        """Copy the store as of one moment, and open the copy to read. It keeps ids and tags.

        It also keeps the capacity, encodings and metadata. What was deleted, trimmed or dropped is
        left out, unless a tag holds it. Others may write to the store meanwhile.

        Args:
            dest: The folder or URL of the new store. Nothing is ever overwritten.
            storage_options: For fsspec, if `dest` is a URL.
        """
        return store_from_job(*new_stores.copy_of_store(self._selection, dest, storage_options))

    def verify(self) -> list[Problem]:
        """Check every file and decode every value. Returns what is wrong: nothing, if all is sound.

        It covers the tags too, and takes bounded memory. Pickles are checked but never loaded.
        If a column needs an extra that is absent, or a trusted store, this raises as a read does.
        """
        return verify(self._source)

    def close(self) -> None:
        """Close its writers, free the caches, and refuse further writes."""
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def store_from_job(
    storage: Storage, job: Callable[[], Source], how_to_resume: str = "run the same call again"
) -> Store:
    """Run a job that makes a store in `storage`, and open that to read."""
    note = partial(jobs.describe_progress, storage, how_to_resume)
    return run_with_note(lambda: Store(job(), None), note, errors_too=False)
