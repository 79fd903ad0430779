"""Scores of a render against its photo."""

import numpy as np

SSIM_WINDOW = 11


def image_scores(image: np.ndarray, truth: np.ndarray, counted: np.ndarray) -> dict[str, float]:
    """PSNR and SSIM (Wang et al. 2004) of [H, W, 3] images in [0, 1], over the pixels that [H, W] `counted` marks.

    SSIM takes the windows that lie wholly on such pixels, and is left out if there is none.
    """
    from scipy.ndimage import minimum_filter
    from skimage.metrics import structural_similarity

    image, truth = image.astype(np.float64), truth.astype(np.float64)
    scores = {"psnr": -10 * float(np.log10(max(np.square(image - truth)[counted].mean(), 1e-10)))}
    windows = minimum_filter(counted, SSIM_WINDOW, mode="constant")
    if windows.any():
        _, similarity = structural_similarity(
            image, truth, gaussian_weights=True, use_sample_covariance=False, data_range=1, channel_axis=-1, full=True
        )
        scores["ssim"] = float(similarity[windows].mean())
    return scores
