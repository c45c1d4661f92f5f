"""How much memory the pictures of a batch or a transcription may take while they are being read."""

import psutil

_MOST_BYTES = 3_000_000_000
"""80 photos of 12 megapixels."""


def pixel_budget() -> int:
    """In bytes. The worker holds a copy, so a sixth of the free memory is a limit too."""
    return min(_MOST_BYTES, psutil.virtual_memory().available // 6)
