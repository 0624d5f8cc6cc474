"""The names that datasets give to each role of column, such as `obs` for "observation".

Case does not matter. If a source has several names of one role, the first in the list is preferred.
"""

import re
from collections.abc import Collection

from trajstore._convert.convention import FLAG_NAMES

_TABLE = {
    "observation": "observation observations obs states state",
    "action": "action actions acts act",
    "reward": "reward rewards rews rew",
    # A flag on an episode's last step. One that is `done` is set however the episode ended.
    "terminated": FLAG_NAMES["terminated"],
    "truncated": FLAG_NAMES["truncated"] + " timelimit.truncated timelimit_truncated",
    "done": FLAG_NAMES["done"] + " is_last episode_terminals episode_end episode_ends next/done",
    # One that is set on every other step.
    "going_on": "not_done not_dones notdone nonterminal nonterminals",
    # A flag on an episode's first step.
    "first": "is_first first episode_starts episode_start step_type",
    # A value for each step.
    "episode": "_episode episode episode_id episode_ids episode_index episode_idx episode_number "
    "ep ep_id ep_idx traj_id traj_ids traj_idx trajectory trajectory_id rollout_id eps_id",
    "environment": "env env_id env_ids env_index env_idx worker worker_id",
    "agent": "agent agent_id agent_ids agent_index agent_idx agent_name",
    "counter": "_step step steps step_id step_index step_idx step_count t timestep timesteps "
    "time_step frame_index",
    "clock": "t time timestamp sim_time",
    "mask": "mask masks valid valids attention_mask",
    "discount": "masks discount discounts",  # It is 0 in a terminal state.
    # A value for each episode.
    "lengths": "episode_lengths episode_length ep_lengths ep_lens traj_lengths "
    "trajectory_lengths lengths length seq_lens",
    "splits": "indices episode_ends episode_starts episode_offsets split_points offsets "
    "episode_start_indices episode_end_indices",
    # One value.
    "count": "num_episodes total_episodes n_episodes num_trajectories",
}
SPELLINGS = {role: spellings.split() for role, spellings in _TABLE.items()}
END_FLAGS = ("terminated", "truncated", "done", "going_on")
RENAMED = ("observation", "action", "reward", "terminated", "truncated")
"""The roles whose columns get the role's name in a store."""
ANY_END = ("terminal", "terminals")
"""Names that mean a terminal state to some, and any end to others."""

TRUE_WORDS = ("true", "yes", "y", "t", "1", "wahr", "vrai", "verdadero")
FALSE_WORDS = ("false", "no", "n", "f", "0", "falsch", "faux", "falso", "")

LIKE_AN_EPISODE = re.compile(
    "(ep|episode|run|traj|trajectory|trial|rollout|demo|game|match|attempt|sequence|session)"
    "[-_ ]?(id|idx|index|no|nr|num|number|name)?s?",
    re.I,
)
"""Names that cut nothing by themselves, but make a column that looks like a label a likely one."""

_NEXT = ("next_{}", "next/{}", "next.{}", "new_{}", "{}_next", "{}2")


def all_named(role: str, names: Collection[str]) -> list[str]:
    by_spelling = {name.lower().replace(" ", "_"): name for name in names}
    return [by_spelling[spelling] for spelling in SPELLINGS[role] if spelling in by_spelling]


def all_of(roles: Collection[str], names: Collection[str]) -> list[str]:
    return [name for role in roles for name in all_named(role, names)]


def is_inverted(name: str) -> bool:
    """Whether a flag of that name marks a step with a 0, as dm_env's `step_type` does the first."""
    name = name.rpartition("/")[2]
    return name == "step_type" or bool(all_of(("going_on", "mask"), [name]))


def first_under(role: str, names: Collection[str]) -> str | None:
    """The column with that role, or the first of a group that has it."""
    roots = all_named(role, {name.partition("/")[0] for name in names})
    return next((name for name in names if name.partition("/")[0] in roots[:1]), None)


def next_paths(names: Collection[str]) -> dict[str, str]:
    """For each column or group of observations, the one that holds its values a step later."""
    paths = {"/".join(name.split("/")[:depth]) for name in names for depth in (1, 2)}
    pairs: dict[str, str] = {}
    for own in all_named("observation", paths):
        spelled = [own, *(x for x in SPELLINGS["observation"] if x not in paths)]
        twins = [form.format(spelling) for spelling in spelled for form in _NEXT]
        free = [twin for twin in twins if twin in paths and twin not in pairs.values()]
        if free:
            pairs[own] = free[0]
    for name in names:  # A table may have a column for each element, such as `obs_0`.
        stem, _, element = name.rpartition("_")
        if element.isdigit() and all_named("observation", [stem]) and f"next_{name}" in paths:
            pairs[name] = f"next_{name}"
    return pairs
