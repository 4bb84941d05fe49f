class WeightsError(ValueError):
    """Weights that cannot be found, downloaded or read."""
