"""Importing this makes the project's packages importable from a checkout that is not installed."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = [str(ROOT), str(ROOT / ".ci" / "packages")]
sys.path[:0] = FOLDERS
