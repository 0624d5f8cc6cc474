"""`Record` around ALE's own vector environment."""

from collections import defaultdict

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from trajstore.gym import Record

vector_env = pytest.importorskip("ale_py.vector_env")
MODES = [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP]


def pong(num_envs, **options):
    """An episode has 6 steps."""
    sizes = {"stack_num": 1, "img_height": 42, "img_width": 42, "max_num_frames_per_episode": 24}
    return vector_env.AtariVectorEnv(
        "pong", num_envs, noop_max=0, use_fire_reset=False, **sizes, **options
    )


def actions_for(info):
    """An action says which environment and step it was chosen for."""
    return (info["env_id"] + info["episode_frame_number"] // 4).astype(np.int64) % 6


def check(stored):
    """Returns the episode's environment."""
    steps = np.arange(stored.length)
    [env] = {info["env_id"] for info in stored["info"]}
    assert [info["episode_frame_number"] for info in stored["info"]] == list(4 * steps)
    assert list(stored["action"]) == list((env + steps) % 6)
    assert list(stored["truncated"]) == list(steps == 5)
    assert stored.complete == (stored.length == 6)
    return env


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("batch_size", "in_halves"), [(2, False), (2, True), (4, True)])
def test_each_result_goes_to_the_episode_of_its_environment(store, mode, batch_size, in_halves):
    env = Record(pong(4, batch_size=batch_size, autoreset_mode=mode), store, info=True)
    frames = defaultdict(list)
    observation, info = env.reset(seed=3)
    done = np.zeros(batch_size, bool)
    for _ in range(60):
        for row, which in enumerate(info["env_id"]):
            if done[row] and mode is AutoresetMode.SAME_STEP:
                frames[which].append(info["final_obs"][row].copy())
            frames[which].append(observation[row].copy())
        if in_halves:
            env.send(actions_for(info))
        observation, _, _, done, info = env.recv() if in_halves else env.step(actions_for(info))
    env.close()

    recorded = defaultdict(list)
    for stored in store:
        which = check(stored)
        assert stored.attrs == ({} if recorded[which] else {"seed": 3, "env": which})
        recorded[which] += [*stored["observation"], stored.final["observation"]]
    assert store.episodes().complete.sum() >= 12
    for which, seen in frames.items():
        assert len(recorded[which]) >= len(seen) - 1
        np.testing.assert_array_equal(recorded[which][: len(seen) - 1], seen[:-1])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("seed", "seeds"), [(70, [70, 71]), (np.array([-1, 9]), [None, 9])])
def test_a_partial_reset_keeps_the_seeds_that_ale_used(store, mode, seed, seeds):
    env = Record(pong(4, autoreset_mode=mode), store, info=True)
    _, info = env.reset()
    for t in range(4):
        if t == 3:
            mask = np.array([False, True, False, True])
            _, info = env.reset(seed=seed, options={"reset_mask": mask})
        *_, info = env.step(actions_for(info))
    env.close()
    found = [(check(one), one.length, one.attrs.get("seed")) for one in store]
    assert found[:4] == [(0, 4, None), (1, 3, None), (2, 4, None), (3, 3, None)]
    assert found[4:] == [(1, 1, seeds[0]), (3, 1, seeds[1])]


def test_calls_that_would_mix_up_results_are_refused(store):
    env = Record(pong(3, batch_size=2), store, info=True)
    _, info = env.reset()
    with pytest.raises(ValueError, match="second reset"):
        env.reset()
    with pytest.raises(ValueError, match=r"call send\(\)"):
        env.recv()
    env.send(actions_for(info))
    with pytest.raises(ValueError, match=r"call recv\(\)"):
        env.step(actions_for(info))
    env.recv()
    env.close()
    assert len({check(one) for one in store}) == store.num_steps >= 1
