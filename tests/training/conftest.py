import pytest
import torch
from training_helpers import write_set


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Nine training images after one is held out, so batches of four end on a single image."""
    return write_set(tmp_path_factory.mktemp("sets") / "blocks", 10)


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """The models here are too small to gain from more, and other tests' processes need the cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
