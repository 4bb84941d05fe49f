"""`owinca eval`: scores on test sets, as tables and pictures."""
