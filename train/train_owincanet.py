"""Trains OWinCANet. With no arguments it runs a short synthetic demo; see --help."""

import sys

from owinca_train.errors import run
from owinca_train.training.command import main

if __name__ == "__main__":
    run(lambda: main("owincanet", sys.argv[1:]))
