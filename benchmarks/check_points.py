"""`launcher plan -m`, start-up included, against Hydra merely composing the same points."""

import itertools

from timing import LAUNCHER, hydra_composing, measure


def axes(points):
    return {
        "optimizer": ["adamw", "sgd"],
        "schedule": ["cosine", "constant"],
        "schedule.learning_rate": [f"{n}e-4" for n in range(1, 11)],
        "seed": list(map(str, range(points // 40))),
    }


def check(points, *more):
    sweep = [f"{key}={','.join(values)}" for key, values in axes(points).items()]
    return measure([*LAUNCHER, "plan", "-m", *sweep, *more])


lines = ([f"{key}={value}" for value in values] for key, values in axes(1000).items())
hydra = hydra_composing(map(list, itertools.product(*lines)))
print(f"Hydra, 1,000 points: {hydra:.1f} s")
small, _ = check(1000)
print(f"launcher, 1,000 points: {small:.2f} s, {hydra / small:.0f} times as fast")
resolving, _ = check(1000, "optimizer.weight_decay=${schedule.learning_rate}")
print(f"the same with an interpolation: {resolving:.2f} s, {hydra / resolving:.0f} times as fast")
large, peak = check(10_000)
print(f"10,000 points: {large:.1f} s, {large / small:.1f} times as long, {peak / 1e6:.0f} MB")
