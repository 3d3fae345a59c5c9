"""Metrics of entire frames: SSIM, PSNR and the power spectrum.

SSIM and PSNR are computed for each frame and then averaged, as in video prediction. The spectrum gives a field's
variance by wavelength; a blurred forecast has too little at short wavelengths. It uses the cosine transform, which
requires no taper at the edges of a region.
"""

from collections.abc import Callable

import numpy as np
from scipy import fft, ndimage

from fieldcast.evaluation.metrics.deterministic import compute_ratio

SSIM_WINDOW = 7
"""The side of SSIM's window. It is uniform and its variances are unbiased, as by default in scikit-image."""

MAX_PSNR = 100.0
"""The PSNR of a perfect frame, in dB, which keeps the mean finite."""

MAX_SHORT_WAVELENGTH = 8
"""The longest wavelength, in cells, that is included in the spectrum ratio."""

_SMOOTHING_PASSES = 8
_C1, _C2 = 0.01**2, 0.03**2  # the stabilizing constants of SSIM

type FrameScore = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Maps a forecast and the truth, (..., y, x) scaled to [0, 1], to each frame's score and whether the frame is
valid. Validity depends only on the truth."""

type FrameTotals = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps a forecast and the truth to totals over origins, as `sum_frame_scores` and `sum_band_power` do."""


def compute_psnr(forecast: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mse, is_valid = _compute_frame_means(np.square(forecast - truth), ~np.isnan(truth))
    return -10 * np.log10(mse.clip(min=10 ** (-MAX_PSNR / 10))), is_valid


def compute_ssim(forecast: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute equation 13 of Wang et al. (2004), over the windows in which every cell was observed."""
    missing = np.isnan(truth)
    x, y = np.where(missing, 0, forecast), np.where(missing, 0, truth)
    mean_x, mean_y = _compute_window_means(x), _compute_window_means(y)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    bessel_correction = SSIM_WINDOW**2 / (SSIM_WINDOW**2 - 1)
    covariance = bessel_correction * (_compute_window_means(x * y) - product)
    variances = bessel_correction * (_compute_window_means(x**2 + y**2) - squares)
    similarity = (2 * product + _C1) * (2 * covariance + _C2) / ((squares + _C1) * (variances + _C2))
    missing_fraction = _compute_window_means(missing) if missing.any() else np.zeros_like(similarity)
    return _compute_frame_means(similarity, missing_fraction < 0.5 / SSIM_WINDOW**2)


def _compute_window_means(values: np.ndarray) -> np.ndarray:
    """Return the mean of each window that lies entirely within the frame."""
    edge = SSIM_WINDOW // 2
    return ndimage.uniform_filter(values, SSIM_WINDOW, output=np.float64, axes=(-2, -1))[..., edge:-edge, edge:-edge]


def _compute_frame_means(values: np.ndarray, valid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    counts = np.count_nonzero(valid, axis=(-2, -1))
    return values.sum(axis=(-2, -1), where=valid) / counts.clip(min=1), counts > 0


IMAGE_SCORES: dict[str, FrameScore] = {"ssim": compute_ssim, "psnr": compute_psnr}


def sum_frame_scores(
    score: FrameScore, shape: tuple[int, ...], ranges: np.ndarray, forecast: np.ndarray, truth: np.ndarray
) -> np.ndarray:
    """Return the sum and the count of the frames' scores, (lead, target, 2), from (origin, lead, target, location).

    `ranges` has each target's low and high, or NaN if it is not scored. SSIM compares luminance as a ratio, so values
    are measured from the low: a temperature then scores the same in Kelvin as in Celsius.
    """
    low, high = ranges.astype(float).T[:, :, None]
    totals = np.zeros((*truth.shape[1:3], 2))
    for pair in zip(forecast, truth, strict=True):  # one origin at a time stays in the processor's cache
        scores, is_valid = score(*(((field - low) / (high - low)).reshape(*field.shape[:2], *shape) for field in pair))
        totals += np.stack([np.where(is_valid, scores, 0), is_valid], axis=-1)
    return totals


def compute_wavelengths(shape: tuple[int, ...]) -> np.ndarray:
    """Return the wavelength of each band, in cells: from twice the shorter side down to 2."""
    return 2 * min(shape) / np.arange(1, min(shape) + 1)


def sum_band_power(shape: tuple[int, ...], forecast: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return the variance of `forecast` and `truth` in each band, summed over origins: (lead, target, band, 2)."""
    side = min(shape)
    bands = np.rint(side * np.hypot(*np.ix_(*(np.arange(size) / size for size in shape)))).astype(int).ravel()
    totals = np.zeros((*truth.shape[1:3], side, 2))
    for lead, target in np.ndindex(truth.shape[1:3]):
        power = np.zeros((*shape, 2))
        for predicted, actual in zip(forecast[:, lead, target], truth[:, lead, target], strict=True):
            if not np.isnan(actual).all():
                pair = _fill_gaps_smoothly(np.stack([predicted, actual], axis=-1, dtype=float).reshape(*shape, 2))
                power += np.square(fft.dctn(pair - pair[0, 0], axes=(0, 1), norm="ortho"))
        for index, field_power in enumerate(power.reshape(-1, 2).T):
            totals[lead, target, :, index] = np.bincount(bands, field_power, side + 1)[1 : side + 1] / len(bands)
    return totals


def _fill_gaps_smoothly(pair: np.ndarray) -> np.ndarray:
    """Fill the truth's gaps smoothly in both fields. A discontinuity at a coast would add short-wave power to both."""
    missing = np.isnan(pair[..., 1])
    if not missing.any():
        return pair
    pair = pair[tuple(ndimage.distance_transform_edt(missing, return_distances=False, return_indices=True))]
    for _ in range(_SMOOTHING_PASSES):
        pair[missing] = ndimage.uniform_filter(pair, 3, axes=(0, 1))[missing]
    return pair


def compute_spectrum_ratio(totals: np.ndarray) -> np.ndarray:
    """Return the ratio of forecast to observed variance at short wavelengths, from `totals`, (..., band, 2)."""
    short_wave_power = totals[..., compute_wavelengths(totals.shape[-2:-1]) <= MAX_SHORT_WAVELENGTH, :].sum(axis=-2)
    return compute_ratio(short_wave_power[..., 0], short_wave_power[..., 1])
