"""`launcher plan -m`, start-up included, against Hydra merely composing the same points."""

from timing import LAUNCHER, grid, hydra_composing, measure, sized, sweep_of

FEW, MANY = sized((1_000, 10_000), short=(4, 40))


def check(points, *more):
    return measure([*LAUNCHER, "plan", *sweep_of(grid(points)), *more])


hydra = hydra_composing(grid(FEW))
print(f"Hydra, {FEW:,} points: {hydra:.1f} s")
small, _ = check(FEW)
print(f"launcher, {FEW:,} points: {small:.2f} s, {hydra / small:.0f} times as fast")
resolving, _ = check(FEW, "optimizer.weight_decay=${schedule.learning_rate}")
print(f"the same with an interpolation: {resolving:.2f} s, {hydra / resolving:.0f} times as fast")
large, peak = check(MANY)
print(f"{MANY:,} points: {large:.1f} s, {large / small:.1f} times as long, {peak / 1e6:.0f} MB")
