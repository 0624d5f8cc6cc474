"""Ray actors record Pendulum into one store, while a learner follows it and fits the dynamics.

On a cluster, give it a bucket or a shared folder: `python examples/ray_actors.py s3://bucket/run`.
"""

import sys
import tempfile

import gymnasium
import ray
import torch

import trajstore
from trajstore.torch import SliceDataset, SliceLoader

ACTORS, STEPS = 2, 20_000


@ray.remote
class Actor:
    def __init__(self, path: str, seed: int) -> None:
        store = trajstore.open(path, "a")
        envs = gymnasium.make_vec("Pendulum-v1", 4, "sync")
        self.envs = trajstore.gym.Record(envs, store, flush_seconds=0.5)
        self.envs.reset(seed=4 * seed)

    def play(self, steps: int) -> None:
        for _ in range(steps // 4):
            self.envs.step(self.envs.action_space.sample())
        self.envs.close()


def main(path: str) -> None:
    store = trajstore.open(path, "a", capacity=1_000_000)
    actors = [Actor.remote(store.path, seed) for seed in range(ACTORS)]
    playing = [actor.play.remote(STEPS) for actor in actors]

    dataset = SliceDataset(store, 1, next=["observation"])
    while not len(dataset.refresh()):
        ray.get(ray.wait(playing, timeout=0.1)[0])  # An actor's error ends the wait.
    model = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Tanh(), torch.nn.Linear(64, 3))
    optimizer = torch.optim.Adam(model.parameters())
    for step, batch in enumerate(SliceLoader(dataset, 256, follow=True)):
        predicted = model(torch.cat([batch["observation"], batch["action"]], -1))
        loss = (predicted - batch["next"]["observation"]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 200 == 0:
            print(f"{len(dataset):6,} steps in the store, loss {loss.item():.3f}")
            if step and not ray.wait(playing, num_returns=ACTORS, timeout=0)[1]:
                break
    ray.get(playing)
    print(f"{ACTORS} actors recorded {len(store.refresh())} episodes.")


if __name__ == "__main__":
    ray.init(include_dashboard=False, ignore_reinit_error=True)
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1] if len(sys.argv) > 1 else folder)
