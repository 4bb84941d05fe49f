"""The trainer behind `owinca train` and the two training scripts."""
