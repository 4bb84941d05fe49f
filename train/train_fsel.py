"""Trains FSEL. With no arguments it runs a short synthetic demo; see --help."""

import sys

from owinca_train.errors import run
from owinca_train.training.command import main

if __name__ == "__main__":
    run(lambda: main("fsel", sys.argv[1:]))
