import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression, RidgeCV

from tokencx_worker.validation import linear_heads
from tokencx_worker.validation.linear_heads import cross_fitted_logits, fit_logistic, fit_ridge


def sample(count):
    rng = np.random.default_rng(0)
    classes = np.arange(60) % (count + 1) % count  # class 0 is twice as large
    features = (7 + 3 * rng.standard_normal((60, 6)) + classes[:, None]).astype(np.float32)
    centred = features - features.mean(axis=0)
    return features, classes, centred / centred.std()


@pytest.mark.parametrize("chunk", [50, 2**22])
@pytest.mark.parametrize(("count", "c"), [(2, 1), (4, 1), (2, 0.01)])
def test_the_head_gives_scikit_learns_probabilities(count, c, chunk, monkeypatch):
    monkeypatch.setattr(linear_heads, "_CHUNK_VALUES", chunk)
    features, classes, scaled = sample(count)
    found = fit_logistic(features, classes, inverse_penalty=c).logits(features)
    expected = LogisticRegression(C=c, class_weight="balanced").fit(scaled, classes)
    np.testing.assert_allclose(softmax(found, axis=1), expected.predict_proba(scaled), atol=2e-3)


def test_the_ridge_regression_is_scikit_learns(monkeypatch):
    monkeypatch.setattr(linear_heads, "_CHUNK_VALUES", 50)
    features, classes, scaled = sample(4)
    found = fit_ridge(features, classes * 1.5, np.arange(60)).logits(features)[:, 0]
    expected = RidgeCV(np.logspace(-2, 5, 15)).fit(scaled, classes * 1.5).predict(scaled)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_cross_fitting_does_not_see_a_photos_own_label():
    rng = np.random.default_rng(0)
    features, classes = rng.standard_normal((200, 400), np.float32), rng.integers(2, size=200)
    assert (fit_logistic(features, classes).logits(features).argmax(axis=1) == classes).all()
    parts = [*cross_fitted_logits(features, classes, np.arange(200) % 5)]
    assert sorted(np.concatenate([rows for rows, _ in parts])) == [*range(200)]
    assert sum((logits.argmax(axis=1) == classes[rows]).sum() for rows, logits in parts) < 125
