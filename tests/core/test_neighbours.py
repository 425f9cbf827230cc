import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from mmproj.core.neighbours import neighbour_distances, tiled_neighbours


def brute_force(x, k):
    return np.sort(cdist(x, x, "sqeuclidean"), axis=1)[:, 1 : k + 1]


def sample(n, d, kind):
    x = np.random.default_rng(n + d).normal(size=(n, d))
    return {"plain": x, "grid": np.round(2 * x), "far": x * np.geomspace(1e-4, 1e4, d) + 1e6}[kind]


@pytest.mark.parametrize("kind", ["plain", "grid", "far"])
@pytest.mark.parametrize(
    "n, d, k", [(40, 1, 3), (90, 7, 4), (90, 7, 20), (400, 2, 5), (1600, 5, 9)]
)
def test_host_searches_are_exact(n, d, k, kind):
    x = sample(n, d, kind)
    np.testing.assert_allclose(neighbour_distances(x, k), brute_force(x, k), rtol=1e-9)


def test_a_batch_is_searched_sample_by_sample():
    x = np.random.default_rng(0).normal(size=(3, 20, 150, 4))
    found = neighbour_distances(x, 5)
    assert found.shape == (3, 20, 150, 5)
    np.testing.assert_allclose(found[2, 17], brute_force(x[2, 17], 5), rtol=1e-9)


@pytest.mark.parametrize("n", [60, 61, 1600])
def test_jax_searches_are_exact_under_vmap(n, x64):
    x = np.stack([sample(n, 3, "plain"), sample(n, 3, "grid")])
    found = jax.jit(jax.vmap(lambda x: neighbour_distances(x, 4)))(x)
    np.testing.assert_allclose(found, [brute_force(each, 4) for each in x], rtol=1e-12)


@pytest.mark.parametrize("n, k", [(50, 6), (2100, 3)])
def test_tiles_are_exact(n, k, x64):
    x = sample(n, 3, "plain")
    rows = np.asarray(jax.jit(tiled_neighbours, static_argnums=1)(jnp.asarray(x), k))
    np.testing.assert_allclose(((x[rows] - x[:, None]) ** 2).sum(axis=-1), brute_force(x, k))


def test_tiles_make_no_array_of_all_pairs():
    x = jax.ShapeDtypeStruct((200_000, 3), jnp.float32)
    program = jax.jit(tiled_neighbours, static_argnums=1).lower(x, 10).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**32 < 4 * 200_000**2


def test_too_many_neighbours_are_refused():
    with pytest.raises(ValueError, match="from 1 to 4"):
        neighbour_distances(np.zeros((5, 2)), 5)


def test_the_layout_in_memory_does_not_matter():
    x = np.random.default_rng(0).normal(size=(50, 3, 40))
    shuffled = x[..., np.arange(40)[::-1]].mT
    expected = neighbour_distances(np.ascontiguousarray(shuffled), 3)
    assert (expected > 0).all()
    np.testing.assert_array_equal(neighbour_distances(shuffled, 3), expected)
