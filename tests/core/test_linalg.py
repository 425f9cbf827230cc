import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mmproj.core.arrays import order_of
from mmproj.core.linalg import gram_root, invert, invert_definite, solve_definite

pytestmark = pytest.mark.usefixtures("x64")


def definite(count, size):
    """Variables whose units span twelve orders of magnitude."""
    roots = np.random.default_rng(size).normal(size=(count, size, 2 * size))
    roots *= np.geomspace(1e-6, 1e6, size)[:, None]
    return roots @ roots.mT


@pytest.mark.parametrize("invert", [invert, invert_definite])
def test_the_inverse_and_its_derivative(invert):
    (matrix,) = definite(1, 6)
    inverse, log_det = invert(matrix)
    units = np.outer(*[np.sqrt(matrix.diagonal())] * 2)
    np.testing.assert_allclose(inverse * units, np.linalg.inv(matrix / units), rtol=1e-10)
    assert log_det == pytest.approx(np.linalg.slogdet(matrix)[1])
    np.testing.assert_allclose(jax.grad(lambda m: invert(m)[1])(matrix), inverse.T)
    inverses, log_dets = jax.vmap(invert)(np.stack([matrix, -matrix]))
    np.testing.assert_allclose(inverses[0] * units, inverse * units, rtol=1e-10)
    assert np.isnan([log_dets[1], invert(-matrix)[1]]).all()


@pytest.mark.parametrize("size", [5, 40])
def test_systems_are_solved_alike_alone_and_in_a_batch(size):
    matrices = definite(3, size)
    expected = 1 / np.sqrt(matrices[0].diagonal())
    rights = matrices @ expected
    matrices[2, 1, 1] *= -1
    for found in (
        jax.vmap(solve_definite)(matrices, rights),
        map(solve_definite, matrices, rights),
    ):
        first, second, indefinite = found
        np.testing.assert_allclose([first, second], [expected] * 2, rtol=1e-9)
        assert np.isnan(indefinite).all()


@pytest.mark.parametrize("n", [1, 2, 64, 65, 3000])
def test_the_order_is_numpys(n):
    rng = np.random.default_rng(n)
    values = rng.normal(size=(2, n)) * 10.0 ** rng.integers(-200, 200, (2, n))
    np.testing.assert_array_equal(order_of(jnp.asarray(values)), np.argsort(values))


def test_a_root_of_the_cross_products_keeps_their_derivative_under_aliasing():
    tall, move = np.random.default_rng(0).normal(size=(2, 30, 4))
    tall[:, 2] = 2 * tall[:, 0]
    expected = tall.T @ tall, tall.T @ move + move.T @ tall
    found = jax.jvp(lambda x: gram_root(x).T @ gram_root(x), (tall,), (move,))
    np.testing.assert_allclose(found, expected, atol=1e-11)
    np.testing.assert_allclose(gram_root(tall).T @ gram_root(tall), expected[0], atol=1e-11)
