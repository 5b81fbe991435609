"""Stock texts and photos, which fill up the reference of ``pyro-ib explain``.

Statistics from the one input that is explained would measure it against itself.
"""

import numpy as np
from sklearn.datasets import load_sample_images

COUNT = 16
TEXTS = (
    "The train to the coast leaves at half past seven, and it is usually on time.",
    "I loved every minute of it and would happily go again.",
    "The battery died after two days, and nobody answered my emails.",
    "Shares fell by three percent after the company cut its forecast for the year.",
    "Could you tell me where the nearest pharmacy is?",
    "She scored twice in the second half, but her team still lost the final.",
    "Researchers found that the drug lowered blood pressure in older patients.",
    "A slow, muddled story that even a fine cast cannot save.",
    "Stir the onions over a low heat until they are soft and golden.",
    "The council will vote on the new housing plan next Tuesday.",
    "Thanks so much for your help, it works perfectly now!",
    "Heavy rain and strong winds are expected across the north tonight.",
    "He never said why he left, and we were too afraid to ask.",
    "To reset your password, open the settings and choose a new one.",
    "The room was small but clean, and the staff were warm and funny.",
    "This agreement may be ended by either party with thirty days of notice.",
)


def photos() -> list[np.ndarray]:
    """Return square crops, of several sizes, of the two photos that come with scikit-learn."""
    random = np.random.default_rng(0)
    crops = []
    for photo in load_sample_images().images * (COUNT // 2):
        height, width, _ = photo.shape
        side = random.integers(height // 3, height)
        top, left = random.integers(height - side), random.integers(width - side)
        crops.append(photo[top : top + side, left : left + side])
    return crops
