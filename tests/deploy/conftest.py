import pytest
from tiny import tiny_model

from owinca_models import save


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "model.safetensors"
    save(tiny_model("owincanet"), path)
    return path
