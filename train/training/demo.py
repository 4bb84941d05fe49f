"""The synthetic demo's verdict: the trained model beside the untrained one, on unseen scenes."""

import json

from owinca_train.data.layouts import find_sets
from owinca_train.predictor import Predictor
from owinca_train.training.config import Config
from owinca_train.training.folder import RunFolder, write_json
from owinca_train.training.network import build
from owinca_train.training.reporting import headline
from owinca_train.training.team import Team
from owinca_train.training.validation import validate

NOTICE = (
    "SYNTHETIC DEMO: a small model on generated camouflage scenes. Its scores do not carry over to photos.\n"
    "Pass --data FOLDER to train on real images with the paper's recipe."
)


def compare(config: Config, folder: RunFolder, team: Team, threads: int) -> None:
    pairs = find_sets(folder.scenes, "test")[0].pairs
    team.say(f"On {len(pairs)} unseen synthetic scenes:")
    results = {}
    for name, weights in (("untrained", build(config)), ("trained", folder.best)):
        results[name] = scores = validate(Predictor(weights, device=str(team.device)), pairs, team, threads)
        assert scores is not None
        team.say(f"  {name:<9}  {headline(scores)}")
    team.on_main(
        lambda: write_json(
            folder.scores, json.loads(folder.scores.read_bytes()) | {"synthetic_test": results}
        )
    )
