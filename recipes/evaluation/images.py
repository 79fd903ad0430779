"""Scores of a render against its photo."""

import numpy as np

SSIM_WINDOW = 11
FITTED_PIXELS = 100_000


def image_scores(image: np.ndarray, truth: np.ndarray, mask: np.ndarray) -> dict[str, float]:
    """PSNR and SSIM (Wang et al. 2004) of [H, W, 3] images in [0, 1], over the pixels that [H, W] `mask` marks.

    SSIM takes the windows that lie wholly on such pixels, and is left out if there is none. `psnr_matched` is of the
    right half, after each channel is given the gain that suits the left half (as in Martin-Brualla et al. 2021).
    """
    from scipy.ndimage import minimum_filter
    from skimage.metrics import structural_similarity

    image = image.astype(np.float64)
    truth = truth.astype(np.float64)
    scores = {"psnr": _decibels((image - truth)[mask])}
    windows = minimum_filter(mask, SSIM_WINDOW, mode="constant")
    if windows.any():
        _, similarity = structural_similarity(
            image, truth, gaussian_weights=True, use_sample_covariance=False, data_range=1, channel_axis=-1, full=True
        )
        scores["ssim"] = float(similarity[windows].mean())
    middle = image.shape[1] // 2
    if mask[:, middle:].any():
        left = mask[:, :middle]
        right = mask[:, middle:]
        matched = (image[:, middle:][right] * fit_gains(image[:, :middle][left], truth[:, :middle][left])).clip(0, 1)
        scores["psnr_matched"] = _decibels(matched - truth[:, middle:][right])
    return scores


def fit_gains(colors: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """[3] factors with which [P, 3] colours, clipped at 1, have the least absolute error. If any will do, it is 1."""
    from scipy.optimize import minimize_scalar

    def error(log_gain: float, own: np.ndarray, true: np.ndarray) -> float:
        return np.abs(np.minimum(np.exp(log_gain) * own, 1) - true).sum() + 1e-3 * abs(log_gain)

    stride = 1 + len(colors) // FITTED_PIXELS
    channels = zip(colors[::stride].T.copy(), truth[::stride].T.copy(), strict=True)
    return np.exp([minimize_scalar(error, bounds=(-2.1, 2.1), args=x, options={"xatol": 1e-7}).x for x in channels])


def _decibels(errors: np.ndarray) -> float:
    return -10 * float(np.log10(max(np.square(errors).mean(), 1e-10)))
