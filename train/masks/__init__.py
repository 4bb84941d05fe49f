"""What the values in mask files mean: each file is surveyed, and then one rule is decided for the set."""
