import itertools
import subprocess
import sys

import numpy as np
import pytest
from scipy import ndimage

import tffdp
from tffdp.errors import UsageError
from tffdp.models import FEATURE_NORM
from tffdp.models.edges import edge_features


@pytest.fixture(scope="module")
def features():
    model = edge_features((28, 28))
    return lambda *images: model(np.float32(images)).numpy() / FEATURE_NORM


def drawn(*corners):
    """A soft stroke through these (row, column) points."""
    image = np.zeros((28, 28))
    for start, end in itertools.pairwise(corners):
        image[tuple(np.rint(np.linspace(start, end, 50)).astype(int).T)] = 1
    return 2 * ndimage.gaussian_filter(image, 1)


SEVEN = drawn((8, 9), (8, 18), (20, 12))
ELL = drawn((7, 10), (20, 10), (20, 18))


@pytest.mark.parametrize(
    "matrix, shift",
    [(np.eye(2), (3, -4)), ([[1, 0], [0.4, 1]], (0, 0)), (np.eye(2) * 0.75, (0, 0))],
    ids=["moved", "slanted", "enlarged"],
)
def test_place_slant_and_size_hardly_matter(features, matrix, shift):
    middle = np.full(2, 13.5)
    changed = ndimage.affine_transform(SEVEN, matrix, middle - np.dot(matrix, middle) + shift)
    seven, same, other = features(SEVEN, changed, ELL)
    assert seven @ same > 0.97
    assert seven @ other < 0.6


def test_brightness_and_contrast_do_not_matter(features):
    plain, washed_out = features(SEVEN, 0.3 + 0.5 * SEVEN)
    assert plain @ washed_out > 0.999


def test_each_image_is_treated_alone(features):
    np.testing.assert_allclose(features(SEVEN)[0], features(1e6 * ELL, SEVEN)[1], atol=1e-4)


def test_degenerate_images_give_finite_features(features):
    blank, dot, line = np.zeros((3, 28, 28))
    dot[3, 20] = line[14, 2:26] = 1
    norms = np.linalg.norm(features(blank, blank + 1, dot, line, np.eye(28)), axis=1)
    np.testing.assert_allclose(norms, [0, 0, 1, 1, 1], atol=1e-5)


@pytest.mark.parametrize("shape, width", [((8, 8), 588), ((40, 20, 1), 588), ((32, 32, 3), 636)])
def test_any_image_gives_frozen_features_of_one_norm(shape, width):
    model = edge_features(shape)
    output = model(np.random.default_rng(0).random((3, *shape), np.float32)).numpy()
    assert output.shape == (3, width)
    np.testing.assert_allclose(np.linalg.norm(output, axis=1), FEATURE_NORM, rtol=1e-5)
    assert not model.trainable_variables


def test_colours_of_equal_brightness_are_told_apart():
    red, green = edge_features((28, 28, 3))(np.eye(3)[:2, None, None] * SEVEN[..., None]).numpy()
    assert red @ green < 0.999 * FEATURE_NORM**2


def test_flat_inputs_are_refused(train, ragged):
    with pytest.raises(UsageError, match="needs images"):
        train(ragged, model="edges", noise=0)


@pytest.mark.slow
def test_the_saved_model_takes_raw_images_without_tffdp(train, digits, tmp_path):
    run = train(digits, recipe="best", epsilon=8, rounds=5)
    x, y = digits.test.take(digits.test.rows)
    np.save(tmp_path / "x.npy", x)
    script = (
        "import sys, keras, numpy as np;"
        "np.save('logits.npy', keras.saving.load_model(sys.argv[1])(np.load('x.npy')));"
        "assert 'tffdp' not in sys.modules"
    )
    command = [sys.executable, "-c", script, run.path / "model.keras"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=120)
    accuracy = np.mean(np.load(tmp_path / "logits.npy").argmax(axis=1) == y)
    assert accuracy == pytest.approx(tffdp.load_run(run.path).record["test_acc"])
    assert accuracy > 0.7


def test_moments_tell_a_small_letter_from_its_capital():
    small, capital = (drawn((14 - r, 14), (14, 14 - r), (14 + r, 14), (14, 14 + r)) for r in (3, 6))
    blank = np.zeros((28, 28))
    plain = edge_features((28, 28))(np.float32([small, capital])).numpy() / FEATURE_NORM
    both = edge_features((28, 28), with_moments=True)(np.float32([small, capital, blank])).numpy()
    np.testing.assert_allclose(np.linalg.norm(both, axis=1), FEATURE_NORM, rtol=1e-5)
    edges, bins = both[:2, :588], both[:2, 588:].reshape(2, 6, 7)
    np.testing.assert_allclose(edges / np.linalg.norm(edges, axis=1)[:, None], plain, atol=1e-5)
    of_small, of_capital = bins.argmax(axis=-1)
    assert (of_small[:3] < of_capital[:3]).all()  # height, width and mass


def test_moments_need_grey_images():
    with pytest.raises(UsageError, match="needs grey images"):
        edge_features((32, 32, 3), with_moments=True)
