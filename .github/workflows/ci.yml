name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    name: ${{ matrix.name }}
    runs-on: ubuntu-latest
    timeout-minutes: ${{ matrix.minutes }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: Checks, command: .ci/run, minutes: 45 }
          - { name: Slow tests, command: .ci/slow, minutes: 120 }
          - { name: Oldest requirements, command: .ci/oldest -n 2, minutes: 45 }
          - name: Python 3.15
            python: "3.15"
            command: pip install -e ".[dev]" && pip check && pytest -n 2
            minutes: 45
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }} # if empty, the file decides
          python-version-file: .python-version
      - run: ${{ matrix.command }}
