import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from mmproj.core import mle
from mmproj.core.special import log_gamma, log_rising

pytestmark = pytest.mark.usefixtures("x64")


def normal(theta, y):
    return -(((y - theta[0]) / jnp.exp(theta[1])) ** 2) / 2 - theta[1]


def test_fits_under_vmap_in_any_units():
    y = np.random.default_rng(0).normal(3, 1, (4, 50)) * np.array([[1e-6], [1], [1e3], [1e6]])
    found = jax.vmap(lambda y: mle.maximum_likelihood(normal, jnp.zeros(2), y))(y)
    assert found.converged.all()
    np.testing.assert_allclose(found.theta[:, 0], y.mean(axis=1), rtol=1e-9)
    np.testing.assert_allclose(jnp.exp(found.theta[:, 1]), y.std(axis=1), rtol=1e-9)


def test_the_estimate_is_differentiable_in_the_data():
    y = np.random.default_rng(0).normal(size=20)
    slope = jax.grad(lambda y: mle.maximum_likelihood(normal, jnp.zeros(2), y).theta[1])(y)
    np.testing.assert_allclose(slope, (y - y.mean()) / (20 * y.var()), rtol=1e-7)


def test_computes_in_the_precision_given():
    y = np.random.default_rng(0).normal(size=50).astype(np.float32)
    found = mle.maximum_likelihood(normal, jnp.zeros(2, jnp.float32), y)
    assert found.theta.dtype == jnp.float32
    assert found.theta[0] == pytest.approx(y.mean(), abs=1e-5)


def test_a_search_gives_up_only_on_its_way_back_to_a_rival():
    # The peak near 2 is higher, by only 0.004.
    surface = mle.autodiff(lambda t: jnp.sum(t / 1000 - (t**2 - 4) ** 2))

    def climb(start, rival=None):
        return mle.newton(surface, jnp.array([start]), jnp.array([True]), rival=rival)

    lower = climb(-3.0)
    returning, higher = climb(-5.0, lower), climb(5.0, lower)
    assert climb(-5.0).converged and not returning.converged
    assert returning.loglik < lower.loglik < higher.loglik and higher.converged
    assert higher.theta[0] == pytest.approx(np.roots([-4, 0, 16, 1e-3]).max(), rel=1e-9)


def test_log_gamma_and_its_derivatives_match_scipy():
    x = np.geomspace(1e-6, 1e8, 200)
    functions = [log_gamma, jax.grad(log_gamma), jax.grad(jax.grad(log_gamma))]
    expected = [special.gammaln(x), special.digamma(x), special.polygamma(1, x)]
    for function, values in zip(functions, expected):
        np.testing.assert_allclose(jax.jit(jax.vmap(function))(x), values, rtol=1e-11, atol=1e-13)


def test_the_rising_factorial_does_not_cancel():
    x = np.geomspace(0.1, 1e12, 30)
    expected = np.log1p(np.arange(5)[:, None] / x).sum(axis=0)
    np.testing.assert_allclose(jax.jit(log_rising)(x, 5.0), expected, atol=1e-13)
