"""Degrade a training slice as another scanner, coil or protocol might."""

import numpy as np

from mpunet_variants.synthesis.scanner import bias_field, blurred, resliced, with_rician_noise

CHANCES = 0.55, 0.3, 0.4, 0.35, 0.4  # in a degraded slice: of blur, else a lower resolution; bias, noise and gamma
BLUR_PIXELS = 0.6, 1.5
COARSER = 1.3, 2.5  # the spacing of a lower resolution, in pixels
NOISE = 0.12  # at most, as a share of a bright tissue's signal
BIAS, BIAS_PIXELS = 0.25, (15, 60)  # the standard deviation of its logarithm, at most, and its width
GAMMA = 1.8  # at most, or at least its inverse
BRIGHT = 2  # interquartile ranges above the median
CT_BRIGHT = 4  # the whole window


def degraded(
    planes: np.ndarray, scaling: np.ndarray, step_pixels: float, rng: np.random.Generator, *, is_ct: bool
) -> np.ndarray:
    """`planes` are one channel's scaled (planes, rows, columns), `step_pixels` apart, and `scaling` is its image's.

    CT is calibrated, so it has no bias field and no other contrast.
    """
    background, centre, spread = scaling.tolist()
    median = max((centre - background) / spread, 0.5)  # as a signal
    blur, coarse, bias, noise, gamma = rng.random(5) < CHANCES
    if blur:
        sigma = rng.uniform(*BLUR_PIXELS)
        soft = blurred(planes, (sigma / step_pixels, sigma, sigma))
        # A blurred scan's quartiles lie closer, so its own scaling gives some of the contrast back.
        lost = 1 if is_ct else float(np.clip(planes.std() / (soft.std() + 1e-6), 1, 2))
        planes = soft * np.float32(lost ** rng.uniform(0, 1.2))
    elif coarse:
        planes = resliced(planes, int(rng.integers(1, 3)), rng.uniform(*COARSER), rng)
    signal = planes + np.float32(median)
    signal = signal if is_ct else np.maximum(signal, 0)
    if bias and not is_ct:
        signal *= bias_field(signal.shape[1:], rng.uniform(*BIAS_PIXELS), rng.uniform(0, BIAS), rng)
    if noise:
        signal = with_rician_noise(signal, rng.uniform(0, NOISE) * (CT_BRIGHT if is_ct else median + BRIGHT), rng)
    if gamma and not is_ct:
        power = GAMMA ** rng.uniform(-1, 1)
        # Such a scan would be scaled by its own quartiles.
        low, middle, high = np.array([median - 0.4, median, median + 0.6]) ** power
        return np.asarray((signal ** np.float32(power) - np.float32(middle)) / np.float32(high - low))
    return np.asarray(signal - np.float32(median))
