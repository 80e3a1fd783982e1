"""The loss curve as a picture."""

import io

import numpy as np
from PIL import Image, ImageDraw

_WIDTH, _HEIGHT, _MARGIN = 720, 400, 56


def loss_plot(losses: list[float]) -> bytes:
    """The mean of each stretch of steps, on a logarithmic scale."""
    means = np.array([part.mean() for part in np.array_split(losses, min(len(losses), 200))])
    low, high = max(means.min(), 1e-9) * 0.95, max(means.max(), 1e-9) * 1.05
    left, right, top, bottom = _MARGIN, _WIDTH - _MARGIN / 2, _MARGIN / 2, _HEIGHT - _MARGIN

    def height_of(loss: float) -> float:
        return bottom + (top - bottom) * np.log(max(loss, low) / low) / np.log(high / low)

    picture = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
    pen = ImageDraw.Draw(picture)
    for loss in np.geomspace(low, high, 6):
        pen.line([(left, height_of(loss)), (right, height_of(loss))], "gainsboro")
        pen.text((left - 6, height_of(loss)), f"{loss:.3g}", "black", anchor="rm")
    for share in np.linspace(0, 1, 5):
        pen.text((left + share * (right - left), bottom + 8), f"{share * len(losses):.0f}", "black", anchor="mt")
    pen.text((_WIDTH / 2, _HEIGHT - 18), "loss by step", "black", anchor="mm")
    across = np.linspace(left, right, len(means) + 1)[1:]
    pen.line([(x, height_of(loss)) for x, loss in zip(across, means, strict=True)], "royalblue", 2)
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()
