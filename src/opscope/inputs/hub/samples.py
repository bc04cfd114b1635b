"""The built-in input: computed, so that it is the same everywhere and needs no download."""

from collections.abc import Container

import numpy as np
from numpy.typing import NDArray

SENTENCE = "The old lighthouse keeper smiled as the last boat came safely home through the storm."
_TOKENS = 16


def sample_ids(vocabulary: int, special: Container[int]) -> list[int]:
    """Ordinary tokens from all over the vocabulary, for a model without a tokenizer."""
    ordinary = [token for token in range(vocabulary) if token not in special] or [0]
    # A large prime stride visits distinct tokens of any realistic vocabulary.
    return [ordinary[step * 7919 % len(ordinary)] for step in range(1, _TOKENS + 1)]


def sample_picture() -> NDArray[np.uint8]:
    """A sun over a striped hill, as 256 x 256 RGB: smooth areas, edges and texture."""
    y, x = np.mgrid[0:1:256j, 0:1:256j]
    picture = np.stack([0.3 + 0.5 * y, 0.5 + 0.4 * y, 1 - 0.2 * x], axis=-1)
    picture[np.hypot(x - 0.7, y - 0.25) < 0.12] = (1.0, 0.85, 0.2)
    hill = y > 0.65 + 0.1 * np.sin(5 * x)
    stripes = 0.7 + 0.3 * np.sin(70 * (x + 2 * y))
    picture[hill] = stripes[hill, None] * (0.2, 0.6, 0.15)
    return np.asarray(np.round(picture * 255), dtype=np.uint8)


def sample_sound(rate_hz: int) -> NDArray[np.float32]:
    """One second of a voice-like tone: a rising pitch with harmonics, in three syllables."""
    seconds = np.arange(rate_hz) / rate_hz
    phase = 2 * np.pi * (120 * seconds + 40 * seconds**2)
    voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 21))
    return np.asarray(0.25 * voice * np.sin(3 * np.pi * seconds) ** 2, dtype=np.float32)
