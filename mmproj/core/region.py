"""The sampling error of a projection, given its embedding. Takes NumPy or JAX arrays."""

from mmproj.core.arrays import Values


def covariance(scores: Values, terms: Values, spare: Values) -> Values:
    """The covariance of linear combinations of the models' Sgf, such as y* with the solve's `gain`.

    A term's overfit adds χ²/n to the error of Sgf, with variance 2/n². The pointwise
    log-likelihoods show only half of that, so the other half is added.

    Args:
        scores: Those combinations of the pointwise log-likelihoods, (combinations, n).
        terms: Those combinations of the indicators of the terms that each model holds.
        spare: n less the models' mean number of parameters.
    """
    n = scores.shape[1]
    centred = scores - scores.mean(axis=1, keepdims=True)
    return (centred @ centred.T / spare + terms @ terms.T / n) / n


def whitening(covariance: Values) -> Values:
    """The matrix W for which |offset @ W|² is Mahalanobis's squared distance."""
    xp = covariance.__array_namespace__()
    values, vectors = xp.linalg.eigh(covariance)
    limits = xp.finfo(values.dtype)
    return vectors / xp.sqrt(xp.maximum(values, limits.eps * values[-1] + limits.tiny**0.5))
