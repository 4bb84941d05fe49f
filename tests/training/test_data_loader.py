import itertools
import math

import numpy as np
import pytest
from PIL import Image
from training_helpers import write_pair

from owinca_train.data import loader as loader_module
from owinca_train.data.augment import make_sample
from owinca_train.data.cache import Cache
from owinca_train.data.layouts import find_sets
from owinca_train.data.loader import Loader, split_batch
from owinca_train.data.pairs import Pair
from owinca_train.data.settings import Augmentation
from owinca_train.data.synthetic import make_scene
from owinca_train.images import resize

GEOMETRY = Augmentation(hflip=True, vflip=True, crop=0.3, mosaic=0.5, rotate=0.5)


@pytest.fixture(scope="module")
def pairs(data):
    return find_sets(data, "train")[0].pairs


def cached(pairs, size, crop=0.0, budget=1e6):
    return Cache(pairs, size, crop, budget)


def images_of(loader, start, stop):
    return np.stack(
        [np.concatenate([batch.tensors[0] for batch in step]) for step in loader.steps(start, stop)]
    )


@pytest.mark.parametrize("size", [(96, 96), (96, 160), (160, 96)])
def test_the_mask_follows_the_image_through_every_change(tmp_path, size):
    shapes = [((20, 20), None), ((90, 300), None), ((150, 150), (136, 138)), ((200, 120), (100, 60))]
    pairs = [Pair(tmp_path / f"{index}.png", tmp_path / f"m{index}.png") for index in range(len(shapes))]
    for pair, sizes in zip(pairs, shapes, strict=True):
        write_pair(*pair[:2], *sizes)
    for seed in range(60):
        image, mask = make_sample(
            cached(pairs, size, GEOMETRY.crop), seed % 4, GEOMETRY, np.random.default_rng(seed)
        )
        assert (image.shape, mask.shape, image.dtype, mask.dtype) == ((*size, 3), size, np.uint8, np.uint8)
        bright, marked = image.mean(2) > 120, mask > 127
        assert (bright & marked).sum() >= 0.85 * (bright | marked).sum()


@pytest.mark.parametrize("name", list(vars(Augmentation())))
def test_each_augmentation_acts_alone(pairs, name):
    plain_image, plain_mask = make_sample(cached(pairs, 64), 0, Augmentation(), np.random.default_rng(0))
    how = Augmentation(**{name: True if name.endswith("flip") else 0.5})
    images, masks = zip(
        *(make_sample(cached(pairs, 64, how.crop), 0, how, np.random.default_rng(s)) for s in range(12)),
        strict=True,
    )
    assert any((image != plain_image).any() for image in images)
    assert any((mask != plain_mask).any() for mask in masks) == (name != "color_jitter")
    if name.endswith("flip"):
        flipped = np.flip(plain_image, 1 if name == "hflip" else 0)
        assert {image.tobytes() for image in images} == {plain_image.tobytes(), flipped.tobytes()}


def test_a_photo_of_8000_pixels_a_side(tmp_path):
    pair = Pair(tmp_path / "big.jpg", tmp_path / "big.png")
    Image.new("L", (8000, 8000), 90).save(pair.image)
    Image.new("1", (8000, 8000), 1).save(pair.mask)
    image, mask = make_sample(cached([pair], 64, 0.1), 0, Augmentation(crop=0.1), np.random.default_rng(0))
    assert (image == 90).all()
    assert (mask == 255).all()


def test_micro_batches_cover_the_batch_evenly():
    for batch, limit, processes in itertools.product(range(1, 42), (None, 1, 2, 3, 10), range(1, 9)):
        if batch < processes:
            continue
        shares = split_batch(batch, limit, processes)
        sizes = [len(part) for share in shares for part in share]
        assert [place for share in shares for part in share for place in part] == list(range(batch))
        assert len({len(share) for share in shares}) == 1
        assert max(1, max(sizes) - 1) <= min(sizes)
        assert max(sizes) <= max(limit or math.ceil(batch / processes), 2 if batch % processes else 1)
    for processes in (1, 2, 4):
        assert [len(part) for share in split_batch(40, 10, processes) for part in share] == [10] * 4


def test_an_epoch_shows_every_image_in_whole_batches_and_a_new_order(pairs):
    loader = Loader(cached(pairs[:9], 32), Augmentation(), 4, [range(4)], seed=0, threads=2)
    first, second = images_of(loader, 0, 2 * loader.steps_per_epoch).reshape(2, 12, -1)
    assert len(np.unique(first, axis=0)) == len(np.unique(second, axis=0)) == 9
    assert (first != second).any()


def test_samples_depend_only_on_the_seed_and_the_step(pairs):
    def loader(share, seed=0, threads=1, budget=0):
        return Loader(cached(pairs, 32, GEOMETRY.crop, budget), GEOMETRY, 4, share, seed, threads)

    whole = images_of(loader([range(4)]), 0, 7)
    assert (images_of(loader([range(2), range(2, 4)], threads=3), 2, 7) == whole[2:]).all()
    for budget in (2e4, 1e6):
        assert (images_of(loader([range(4)], threads=2, budget=budget), 0, 7) == whole).all()
    assert (images_of(loader([range(2, 4)]), 0, 7) == whole[:, 2:]).all()
    assert (images_of(loader([range(4)], seed=1), 0, 7) != whole).any()


@pytest.mark.parametrize(("budget", "kept"), [(0, 0), (3 * 4096 + 100, 3), (1e6, 10)])
def test_the_cache_keeps_to_its_budget_and_reads_what_it_keeps_once(pairs, budget, kept, monkeypatch):
    reads, read = [], Cache._read
    monkeypatch.setattr(Cache, "_read", lambda *args: reads.append(1) or read(*args))
    images_of(Loader(cached(pairs, 32, budget=budget), Augmentation(), 5, [range(5)], 0, 1), 0, 6)
    assert len(reads) == kept + 3 * (10 - kept)


@pytest.mark.parametrize("crop", [0, 0.1])
def test_a_cached_sample_is_as_sharp_as_a_photo_at_prediction(tmp_path, crop):
    pair, rng = Pair(tmp_path / "a.png", tmp_path / "m.png"), np.random.default_rng(0)
    Image.fromarray(photo := rng.integers(0, 256, (300, 400, 3), np.uint8)).save(pair.image)
    Image.new("L", (400, 300), 255).save(pair.mask)
    cache = cached([pair], 128, crop)
    found = np.mean([make_sample(cache, 0, Augmentation(crop=crop), rng)[0].std() for _ in range(20)])
    kept = 1 - crop / 2
    assert found == pytest.approx(resize(photo[: int(300 * kept), : int(400 * kept)], 128).std(), rel=0.1)


def test_the_loader_reads_only_a_little_ahead(pairs, monkeypatch):
    made = []
    monkeypatch.setattr(loader_module, "make_sample", lambda *args: made.append(1) or make_sample(*args))
    steps = Loader(cached(pairs * 1000, 32), Augmentation(), 4, [range(4)], seed=0, threads=2).steps(0, 10**9)
    next(steps)
    steps.close()
    assert 4 <= len(made) <= 20


def test_a_synthetic_object_does_not_stand_out_by_colour():
    scenes = [make_scene(np.random.default_rng(seed)) for seed in range(40)]
    gaps = [
        (image[mask > 0].mean(0) - image[mask == 0].mean(0)) / image.std((0, 1)) for image, mask in scenes
    ]
    assert np.abs(np.mean(gaps, axis=0)).max() < 0.15
    assert all(0.03 < (mask > 0).mean() < 0.4 for _, mask in scenes)
