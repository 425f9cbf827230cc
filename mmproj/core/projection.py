"""Locate the generating process among embedded models. Takes NumPy or JAX arrays.

Ponciano and Taper's equation 9 says that h² = Sgg − Sgf_i − |y_i − y*|² for every model i.
"""

from typing import NamedTuple

from mmproj.core.arrays import Values


class Solution(NamedTuple):
    location: Values  # y*
    level: Values  # Sgg − h², which is all that the equations identify
    residuals: Values  # each model's h_i² less their weighted mean
    gain: Values  # (axes, models): the derivative of y* in Sgf

    def h2(self, sgg: Values) -> Values:
        """The squared distance from the generating process to the space of the models."""
        return sgg - self.level


def objective(sgg: Values, location: Values, coordinates: Values, sgf: Values) -> Values:
    """The sum over pairs of models of (h_i² − h_j²)². Sgg cancels from it."""
    xp = coordinates.__array_namespace__()
    h2 = sgg - sgf - xp.sum((coordinates - location) ** 2, axis=1)
    return len(h2) * xp.sum((h2 - xp.mean(h2)) ** 2)


def solve(coordinates: Values, sgf: Values, weights: Values | None = None) -> Solution:
    """The minimum of `objective`, which is a regression of Sgf_i + |y_i|² on 2 y_i.

    `weights` are those of the equations. An axis along which they all agree gets their coordinate.
    Leading axes of `sgf` and `weights` hold separate problems.

    >>> import numpy as np
    >>> models = np.array([[0.0, 0.0], [1.0, 0.0], [0.0, 1.0], [1.0, 1.0]])
    >>> solve(models, -((models - [3.0, 2.0]) ** 2).sum(axis=1)).location.round(9)
    array([3., 2.])
    """
    xp = coordinates.__array_namespace__()
    weights = xp.ones_like(sgf) if weights is None else weights
    share = weights / weights.sum(axis=-1, keepdims=True)
    centre, known = share @ coordinates, xp.where(share > 0, sgf, 0)
    centred = coordinates.T - centre[..., None]  # (axes, models)
    squares = centred * centred
    response = known + squares.sum(axis=-2)
    response = response - xp.vecdot(share, response)[..., None]

    eps = float(xp.finfo(centred.dtype).eps)
    variance = squares @ share[..., None]
    spans = variance > eps * variance.max(axis=-2, keepdims=True)
    unit = spans * xp.where(spans, variance, 1) ** -0.5
    scaled = centred * unit
    weighted = scaled * share[..., None, :]
    ridge = xp.eye(coordinates.shape[1], dtype=unit.dtype) * xp.where(spans, 8 * eps, 1)
    gain = unit / 2 * xp.linalg.solve(weighted @ scaled.mT + ridge, weighted)
    location = centre + (gain @ response[..., None])[..., 0]

    squared = ((coordinates.T - location[..., None]) ** 2).sum(axis=-2)
    level = xp.vecdot(share, known + squared)
    return Solution(location, level, level[..., None] - sgf - squared, gain)


def anchoring(points: Values, anchors: Values, kl: Values, weights: Values) -> Values:
    """Σ_j a_j (|y_i − y_j|² − KL(f_j ‖ f_i)), to be taken from Sgf_i. `kl` is (anchors, points).

    It is the asymmetry of KL and the embedding's error as seen from the well supported models,
    and vanishes when KL is exactly Euclidean.
    """
    centre, length = weights @ anchors, weights @ (anchors**2).sum(axis=1)
    return (points**2).sum(axis=1) - 2 * centre @ points.T + length[..., None] - weights @ kl


def precision_weights(sgf: Values, n: Values) -> Values:
    """1 / (ΔKL + 2/n): the variance of a difference in Sgf grows with the divergence."""
    xp = sgf.__array_namespace__()
    return 1 / (xp.max(sgf, axis=-1, keepdims=True) - sgf + 2 / n)


def project(
    coordinates: Values,
    kl: Values,
    sgf: Values,
    anchor: Values | None = None,
    weights: Values | None = None,
) -> Solution:
    """Project the generating process into an embedding of `kl`.

    Args:
        coordinates: (models, axes).
        kl: The directed divergences among the models, all finite.
        sgf: Each model's Sgf, or −KL(g ‖ f) for the true projection of a known process.
        anchor: The Akaike weights, for the anchored method. None gives the paper's.
        weights: Of the equations; 0 leaves a model out.
    """
    if anchor is not None:
        sgf = sgf - anchoring(coordinates, coordinates, kl, anchor)
    return solve(coordinates, sgf, weights)
