"""What changes as a run goes on. Each is a function of the step, so there is no state to save."""

import math

from owinca_train.training.config import Recipe


def learning_rate(recipe: Recipe, step: int, steps_per_epoch: int) -> float:
    epoch, steps = step // steps_per_epoch, recipe.epochs * steps_per_epoch
    factors = {
        "poly": (1 - epoch / recipe.epochs) ** recipe.poly_power,
        "step": 0.1 ** (epoch // recipe.step_epochs),
        "cosine": 1 - _cosine_rise(step / steps),
        "constant": 1.0,
    }
    rise = (step + 1) / max(step + 1, recipe.warmup * steps)
    return recipe.lr * factors[recipe.schedule] * rise


def uncertainty_weight(recipe: Recipe, step: int, steps_per_epoch: int) -> float:
    return recipe.uncertainty_weight * _cosine_rise(step % steps_per_epoch / steps_per_epoch)


def _cosine_rise(progress: float) -> float:
    return (1 - math.cos(math.pi * progress)) / 2
