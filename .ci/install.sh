# shellcheck shell=bash
# Sourced from the checkout's root: installs the project into .venv with the newest supported torch, and activates it.
export CI=1 # a test that needs the C++ kernels then fails without them, instead of skipping

python3 -m venv .venv
source .venv/bin/activate
pip install --quiet torch==2.16.0 torchvision==0.29.2
pip install --quiet -e '.[dev]'
