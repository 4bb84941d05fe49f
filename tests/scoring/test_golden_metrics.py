"""`score_image` against the values that PySODMetrics gave; see golden/README.md."""

import numpy as np
import pytest
from metric_cases import GOLDEN_PATH, generate_cases

from owinca_train.metrics import score_image

CASES = generate_cases()


@pytest.fixture(scope="module")
def golden():
    with np.load(GOLDEN_PATH) as file:
        arrays = dict(file)
    names = arrays.pop("names").tolist()
    assert names == list(CASES)
    return {name: {key: array[index] for key, array in arrays.items()} for index, name in enumerate(names)}


def assert_record_matches(record, expected):
    actual = record.values | {f"curve_{key}": curve for key, curve in record.curves.items()}
    assert actual.keys() == expected.keys()
    for key, value in actual.items():
        np.testing.assert_allclose(value, np.float64(expected[key]), rtol=0, atol=1e-6, err_msg=key)


@pytest.mark.parametrize("name", CASES)
def test_values_and_curves_match_pysodmetrics(name, golden):
    assert_record_matches(score_image(*CASES[name]), golden[name])


@pytest.mark.parametrize("name", ["37x50-lattice-noise", "37x50-empty-faint", "ignore_scattered-disc"])
@pytest.mark.parametrize(
    "convert",
    [np.int64, np.float64, np.asfortranarray, lambda array: array[::-1].copy()[::-1]],
    ids=["int64", "float64", "column_major", "negative_stride"],
)
def test_dtype_and_strides_do_not_change_scores(name, convert, golden):
    prediction, mask, ignore_mask = CASES[name]
    assert_record_matches(score_image(convert(prediction), convert(mask), ignore_mask), golden[name])


def test_fully_ignored_image_raises():
    mask = np.zeros((3, 4), np.uint8)
    with pytest.raises(ValueError, match="void covers all 12 pixels"):
        score_image(mask, mask, mask == 0)
