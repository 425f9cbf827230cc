"""Enumeration against brute force, and huge Gaussian sets against one fit at a time."""

import itertools

import numpy as np
import pandas as pd
import pytest

import mmproj as mp

NAMES = [f"x{i}" for i in range(12)]


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(80, 12)), columns=NAMES)
    table["x1"] = table.x0 + 1e-6 * table.x1
    table["x2"] = 1e8 * table.x2 + 1e11
    table["g"] = rng.choice(list("abcd"), 80)
    return table.assign(y=table.x0 + table.x5 + rng.normal(size=80))


def least_squares(table, name):
    columns = pd.get_dummies(table[[t for t in name.split(" + ") if t != "1"] + ["y"]], dtype=float)
    columns = (columns - columns.mean()) / columns.std()
    y = columns.pop("y") * table.y.std()
    solution, _, rank, _ = np.linalg.lstsq(columns.to_numpy(), y, rcond=1e-10)
    variance = np.mean((y - columns.to_numpy() @ solution) ** 2)
    return -len(y) / 2 * (np.log(2 * np.pi * variance) + 1), rank + 2


@pytest.mark.parametrize("seed", range(20))
def test_random_rules_match_brute_force(seed):
    rng = np.random.default_rng(seed)
    terms = ["a", "b", "c", "d", "e", "a:b", "a:c"]
    keep, pair, need = (
        list(map(str, rng.choice(terms, k, replace=False))) for k in (seed % 2, 2, 2)
    )
    fewest, most = sorted(rng.integers(0, 8, 2).tolist())
    expected = {
        frozenset(subset)
        for size in range(fewest, most + 1)
        for subset in map(set, itertools.combinations(terms, size))
        if all(set(term.split(":")) <= subset for term in subset)
        and set(keep) <= subset
        and not set(pair) <= subset
        and (need[0] not in subset or need[1] in subset)
    }
    models = mp.subsets(
        "y ~ " + " + ".join(terms),
        keep=keep,
        min_terms=fewest,
        max_terms=most,
        exclude=[pair],
        requires={need[0]: need[1]},
    )
    assert len(models) == len(expected)
    if expected:
        assert {frozenset(name.split(" + ")) - {"1"} for name in models} == expected


@pytest.mark.parametrize(
    "options", [{}, {"keep": "x3", "max_terms": 9, "exclude": [("x4", "x5")]}], ids=["all", "ruled"]
)
def test_a_huge_set_equals_one_fit_at_a_time(data, options):
    data = data.assign(u=data.x3**2, v=data.x4**2)
    fits = mp.fit(mp.subsets("y ~ .", **options), data)
    assert len(fits) > 4096
    table = fits.table()
    for name, row in table.sample(25, random_state=0).iterrows():
        assert (row.loglik, row.K) == pytest.approx(least_squares(data, name), abs=1e-7)
    best = fits[table.index[0]]
    assert best.log_prob().sum() == pytest.approx(best.loglik)
    holds = [["x5" in name.split(" + ")] for name in table.index]
    importance = fits.importance().loc["x5"]
    assert importance.tolist() == pytest.approx([(table.weight @ holds).item(), np.sum(holds)])


@pytest.mark.parametrize("family", ["binomial", "poisson", "gamma"])
def test_a_large_set_that_shares_its_first_step_matches_statsmodels(family):
    import statsmodels.api as sm

    rng = np.random.default_rng(1)
    table = pd.DataFrame(rng.normal(size=(300, 10)), columns=[*NAMES[:9], "shift"])
    # Rare events and steep slopes make a full first step overshoot.
    mean = np.exp(-3 + 2 * table.x0 - table.x8 + table["shift"])
    y, reference = {
        "binomial": (rng.binomial(1, mean / (1 + mean)), sm.families.Binomial()),
        "poisson": (rng.poisson(mean), sm.families.Poisson()),
        "gamma": (rng.gamma(4, mean / 4), sm.families.Gamma(sm.families.links.Log())),
    }[family]
    models = mp.subsets(f"y ~ {' + '.join(NAMES[:9])} + offset(shift)", family)
    fits = mp.fit(models, table.assign(y=y), progress=False)
    assert fits.usable.all()
    for name in list(models)[::73]:
        design = sm.add_constant(table)[["const", *(t for t in name.split(" + ") if t != "1")]]
        theirs = sm.GLM(y, design, reference, offset=table["shift"]).fit(tol=1e-13, maxiter=500)
        ours = list(fits[name].params.values())[: design.shape[1]]
        np.testing.assert_allclose(ours, theirs.params, atol=1e-5)


def test_a_huge_set_counts_a_repeated_column_once(data):
    plain = mp.fit(mp.subsets("y ~ . - x1"), data)
    doubled = mp.fit(mp.subsets("y ~ . - x1"), data.assign(copy=3 * data.x5))
    assert doubled.usable.sum() == len(plain)
    pd.testing.assert_frame_equal(doubled.table(top=20), plain.table(top=20), atol=1e-8)


def test_few_terms_of_many(data):
    fits = mp.fit(mp.subsets("y ~ .", max_terms=2), data)
    assert len(fits) == 1 + 13 + 78
    for name, row in fits.table().iterrows():
        assert (row.loglik, row.K) == pytest.approx(least_squares(data, name), abs=1e-7)


def test_without_an_intercept_the_first_factor_has_every_level(data):
    data = data.assign(h=np.where(data.x3 > 0, "high", "low"))
    fits = mp.fit(mp.subsets("y ~ 0 + g + h"), data)
    assert fits.table().K.to_dict() == {"0": 1, "0 + g": 5, "0 + h": 3, "0 + g + h": 6}
    assert fits["0 + h"].params["hlow"] == pytest.approx(data.y[data.h == "low"].mean())


def test_models_are_found_by_their_terms(data):
    fits = mp.fit(mp.subsets("y ~ x0 * g"), data)
    assert fits["y ~ g * x0"].name == "x0 + g + x0:g"
    assert "x0:g" not in fits
    with pytest.raises(KeyError, match="x9"):
        fits["x9"]


def test_sets_can_be_mixed(data):
    fits = mp.fit(
        {"raw": mp.subsets("y ~ x0"), "own": "y ~ x5", "t": mp.subsets("y ~ x0", "student_t")}, data
    )
    assert list(fits) == ["raw: 1", "raw: x0", "own", "t: 1", "t: x0"]
    assert fits["t: x0"].k == 4


def test_a_misspelt_term_is_refused():
    with pytest.raises(ValueError, match="'c' is not a term"):
        mp.subsets("y ~ a + b", keep=["c"])
