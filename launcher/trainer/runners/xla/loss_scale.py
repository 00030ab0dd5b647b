"""Dynamic loss scaling. It lives on the device, since one host call may hold many steps."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from launcher.trainer.plan.schedules import LARGEST_DYNAMIC_SCALE, SMALLEST_DYNAMIC_SCALE


class DynamicScale(NamedTuple):
    scale: Any
    good_steps: Any

    def after(self, is_finite: Any, growth_interval: Any) -> "DynamicScale":
        good_steps = jnp.where(is_finite, self.good_steps + 1, 0)
        grows = good_steps >= growth_interval
        factor = jnp.where(is_finite, jnp.where(grows, 2.0, 1.0), 0.5)
        scale = jnp.clip(self.scale * factor, SMALLEST_DYNAMIC_SCALE, LARGEST_DYNAMIC_SCALE)
        return DynamicScale(scale, jnp.where(grows, 0, good_steps))
