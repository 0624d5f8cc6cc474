"""Puts a run's rows in order: by episode, environment or agent, and then by step."""

import numpy as np

from trajstore._arrays import Bools, Ints, run_starts
from trajstore._convert.named import groups, ordering, runs, spellings
from trajstore._convert.named.steps import RunSteps, named_column
from trajstore._convert.reader import Choices
from trajstore.errors import ArgumentError


def ordered(steps: RunSteps, choices: Choices) -> tuple[Ints, Bools, str | None]:
    """The rows in order; after which of them a series ends; and the column of episodes' labels."""
    asked, rows = choices.episode_by, np.arange(steps.count)
    labels = steps.label_column("episode") if choices.ends is None else None
    is_of_layout = asked in runs.AXES or (
        asked == groups.AS_EPISODES and asked not in steps.columns
    )
    if isinstance(asked, str) and not is_of_layout:
        labels = named_column(steps, "episode_by", asked)
    counter = None if steps.counter is None else steps.values(steps.counter)

    series = np.zeros(steps.count, np.int64) if labels is None else _numbered(steps, labels)
    if isinstance(asked, int):
        series = ordering.paired(series, rows % asked)
    else:
        series = _by_environment(steps, series)
        series = _by_agent(steps, series)
        if not series.any():
            series = rows % (ordering.period(steps.pair, counter) or 1)
    order = series.argsort(kind="stable")
    if labels and counter is not None:
        by_step = np.lexsort((counter, series))
        has_no_step_twice = len(run_starts(series[by_step], counter[by_step])) == steps.count
        order = by_step if has_no_step_twice else order
    is_break = np.append(np.diff(series[order]) != 0, True)
    return order, is_break, labels


def _by_environment(steps: RunSteps, series: Ints) -> Ints:
    """Environments that take turns only after an end need not be pulled apart."""
    name = steps.label_column("environment")
    if name is None:
        return series
    environments = _numbered(steps, name)
    before_turns = run_starts(environments)[1:] - 1
    is_end = steps.any_set(steps.flags(*spellings.END_FLAGS))
    if not series.any() and is_end[before_turns].all():
        return series
    return ordering.paired(series, environments)


def _by_agent(steps: RunSteps, series: Ints) -> Ints:
    """Agents that act at the same step have a series each. Those that take turns share one."""
    name = steps.label_column("agent")
    clock = steps.counter or steps.label_column("clock")
    if name is None or clock is None:
        return series
    agents, times = _numbered(steps, name), steps.values(clock)
    order = np.lexsort((times, series)) if series.any() else np.arange(steps.count)
    moments = run_starts(series[order], times[order])
    moves = run_starts(series[order], times[order], agents[order])
    return ordering.paired(series, agents) if len(moves) > len(moments) else series


def _numbered(steps: RunSteps, name: str) -> Ints:
    labels = steps.without_gaps(name)
    is_empty = labels == "" if labels.dtype.kind == "U" else labels != labels
    if is_empty.any() and not is_empty.all():
        raise ArgumentError(
            f"{name!r} in {steps.source} is empty in row {is_empty.argmax():,}, so that step "
            "belongs nowhere. Give every row its label"
        )
    return ordering.numbered(labels)
