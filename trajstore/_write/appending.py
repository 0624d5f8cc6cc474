"""`append` and `extend`: commit whole episodes. On failure, a note says which were stored."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from trajstore._format.metadata import check_element_order, element_names
from trajstore._write import packing
from trajstore._write.packing import CheckedEpisode
from trajstore._write.transaction import Transaction
from trajstore._write.upkeep import request_checkpoint
from trajstore.episode import Episode
from trajstore.errors import ArgumentTypeError, SchemaError, run_with_note, with_prefix


def append(transaction: Transaction, episode: Episode, upkeep: Callable[[], None]) -> int:
    """Commit one episode, and return its id."""

    def run() -> int:
        checked = transaction.prepare(episode)
        packing.check_trusted(transaction.validator.schema, episode)
        _check_element_order(transaction, episode)
        transaction.add(checked)
        transaction.commit()
        upkeep()
        return transaction.ids[0]

    def note() -> str | None:
        if transaction.token.is_committed is None:
            return "The episode may or may not have been appended."
        if transaction.token.is_committed:
            return f"The episode was appended, with the id {transaction.ids[0]}."
        return None

    return run_with_note(run, note)


def extend(
    first: Transaction, episodes: Iterable[Mapping[str, Any]], upkeep: Callable[[], None]
) -> list[int]:
    """Commit episodes a segment at a time, beginning with the transaction `first`."""
    if isinstance(episodes, Mapping):
        if getattr(episodes, "ndim", 0) < 2:
            raise ArgumentTypeError("extend takes many episodes: call append for one")
        episodes = list(episodes)  # A TensorDict of [episodes, steps].
    if not isinstance(episodes, Iterable):
        raise ArgumentTypeError(f"extend takes an iterable of episodes, not {episodes!r}")
    is_list = isinstance(episodes, list | tuple)
    transactions = [first]

    def checked(check: Callable[[Episode], CheckedEpisode]) -> Iterator[CheckedEpisode]:
        for position, given in enumerate(episodes):
            episode = given if isinstance(given, Episode) else Episode(given)
            try:
                result = check(episode)
                _check_element_order(first, episode)
            except (SchemaError, ArgumentTypeError) as error:
                raise with_prefix(f"episode {position} of those given", error) from None
            packing.check_trusted(first.validator.schema, episode)
            yield result

    def commit() -> None:
        if (full := transactions[-1]).num_episodes:
            # The next is begun first, so that a commit that fails is not tried again.
            transactions.append(Transaction(first.source, first.validator))
            full.commit()
            upkeep()

    def ids(*, is_committed: bool | None) -> list[int]:
        """The ids from the transactions with that outcome. None stands for an uncertain one."""
        matching = (one for one in transactions if one.token.is_committed is is_committed)
        return [episode_id for one in matching for episode_id in one.ids.values()]

    def run() -> list[int]:
        if is_list:  # Validate all before writing any.
            for _ in checked(first.validate):
                pass
        try:
            # A generator may yield the same buffers again with other values, so those are copied.
            for episode in checked(lambda one: transactions[-1].prepare(one, copy=not is_list)):
                if not transactions[-1].has_room(episode):
                    commit()
                transactions[-1].add(episode)
        except KeyboardInterrupt:
            with suppress(Exception):  # An error would hide the interrupt, whose note tells enough.
                commit()
            raise
        finally:
            commit()
        request_checkpoint(first.source, len(ids(is_committed=True)))
        return ids(is_committed=True)

    def note() -> str:
        sure, unsure = ids(is_committed=True), ids(is_committed=None)
        notes = [f"The first {len(sure):,} episodes were appended."] if sure else []
        if unsure:
            which = "next" if sure else "first"
            notes.append(f"The {which} {len(unsure):,} episodes may or may not have been appended.")
        return " ".join(notes)

    return run_with_note(run, note)


def _check_element_order(transaction: Transaction, episode: Episode) -> None:
    """Refuse an episode from a store or source that has, say, the joints in another order."""
    if episode._element_names:
        metadata = transaction.source.log.state.settings.metadata
        own = element_names(metadata, transaction.validator.schema)
        check_element_order(
            [("the store", own), ("the episode", episode._element_names)],
            "replace that column, as in episode | {name: reordered}. Bags that are imported in "
            "one call get one order",
        )
