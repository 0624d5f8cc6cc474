"""Arrays whose names tell their episode, such as `run_3/actions`, `actions_3` or `actions/3`."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import partial

from trajstore._convert.named import spellings
from trajstore._convert.named.bundle import Bundle
from trajstore._convert.reader import natural_key
from trajstore._display import keyword, python_or_shell

AS_EPISODES = "group"
"""The value of `episode_by` that says that numbered arrays are episodes, and not agents."""
MOST_AGENTS = 32
EPISODE_KEY = re.compile(r"((ep|episode|traj|trajectory|demo|run|rollout)[-_ ]?)?[0-9]+", re.I)

_NUMBERED = re.compile(r"(.*?)_([0-9]+)(?:_([0-9]+))?")


def has_steps(names: Iterable[str]) -> bool:
    listed = list(names)
    return any(spellings.first_under(role, listed) for role in ("action", "observation"))


def with_groups(bundle: Bundle) -> Bundle:
    def group(members: dict[str, str]) -> Bundle:
        own = Bundle(attrs=dict(common))
        for own_name, name in members.items():
            if name in bundle.columns:
                own.columns[own_name] = bundle.columns[name]
            else:
                own.attrs[own_name] = bundle.attrs[name]
        return own

    found = grouped([*bundle.columns, *bundle.attrs])
    taken = {name for members in found.values() for name in members.values()}
    common = {name: value for name, value in bundle.attrs.items() if name not in taken}
    bundle.groups = {name: partial(group, members) for name, members in found.items()}
    return bundle


def grouped(names: list[str]) -> dict[str, dict[str, str]]:
    """For each episode its arrays, by their own names."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        group, _, rest = name.partition("/")
        if rest:
            groups[group][rest] = name
        elif numbered := _NUMBERED.fullmatch(name):  # d3rlpy numbers a tuple's members after that.
            own, episode, member = numbered.groups()
            groups[episode][f"{own}/{member}" if member else own] = name
    has_own_steps = has_steps(names) or spellings.all_named("reward", names)
    if not groups or has_own_steps or not all(map(has_steps, groups.values())):
        return {}
    return {name: groups[name] for name in sorted(groups, key=natural_key)}


def are_few_and_unnamed(keys: Collection[str]) -> bool:
    if len(keys) > MOST_AGENTS:
        return False
    return all(key.isdigit() or key.startswith("agent") for key in keys)


def agents_question(source: object) -> str:
    return (
        f"the numbered arrays of {source} are equally long. Pass "
        f"{keyword('episode_by', AS_EPISODES)} if each number is an episode, or "
        f"{python_or_shell('ends=[]', '--ends none')} if they are the agents of one"
    )
