import numpy as np
import pytest

from recipes.evaluation.images import image_scores


def test_psnr_and_ssim_follow_their_definitions():
    random = np.random.default_rng(0)
    truth = random.random((14, 16, 3))
    image = 0.7 * truth + 0.3 * random.random(truth.shape)
    bell = np.exp(-(np.arange(-5, 6) ** 2) / (2 * 1.5**2))
    window = np.outer(bell, bell) / bell.sum() ** 2

    def mean(values):
        return (np.lib.stride_tricks.sliding_window_view(values, (11, 11), axis=(0, 1)) * window).sum(axis=(3, 4))

    a, b = mean(image), mean(truth)
    variances, covariance = mean(image**2) - a**2 + mean(truth**2) - b**2, mean(image * truth) - a * b
    ssim = (2 * a * b + 0.01**2) * (2 * covariance + 0.03**2) / (a**2 + b**2 + 0.01**2) / (variances + 0.03**2)
    expected = {"psnr": -10 * np.log10(np.mean((image - truth) ** 2)), "ssim": ssim.mean()}
    scores = image_scores(image, truth, np.ones((14, 16), bool))
    assert {name: scores[name] for name in expected} == pytest.approx(expected)

    mask = np.pad(np.ones((14, 16), bool), ((0, 0), (0, 4)))
    wider = [np.concatenate([x, random.random((14, 4, 3))], axis=1) for x in (image, truth)]
    scores = image_scores(*wider, mask)
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert image_scores(image[:9], truth[:9], np.ones((9, 16), bool)).keys() == {"psnr", "psnr_matched"}


def test_the_matched_score_fits_on_the_left_half_and_scores_on_the_right():
    image, everywhere = np.random.default_rng(0).uniform(0.1, 0.9, (12, 20, 3)), np.ones((12, 20), bool)
    truth = (image * [0.5, 1.0, 1.6]).clip(0, 1)
    assert image_scores(image, truth, everywhere)["psnr_matched"] > 80
    truth[:, 10:] -= 0.01  # A fit on the whole view would take part of this away.
    assert image_scores(image, truth, everywhere)["psnr_matched"] == pytest.approx(40, abs=0.01)
