import numpy as np
import pytest
from scipy.stats import multivariate_normal, norm

from mmproj.datasets import penguins
from mmproj.datasets.path_models import (
    PATHS,
    grace_keeley,
    grace_keeley_models,
    grace_keeley_truth,
)

TRUE = {f"{effect} ~ {cause}" for cause, effect in PATHS}


def paths(model):
    return {p.label for p in model.structure.parameters if p.is_term}


def test_the_table_and_the_truth_are_one_process():
    data = grace_keeley(200_000)
    np.testing.assert_allclose(data.var(), 1, atol=0.015)
    np.testing.assert_allclose(grace_keeley_truth().sample(n=200_000).cov(), data.cov(), atol=0.02)
    assert grace_keeley(seed=3).equals(grace_keeley(seed=3))


@pytest.mark.parametrize(("which", "lacking"), [("near", 0), ("all_wrong", 1), ("far", 3)])
def test_how_many_true_paths_each_set_lacks(which, lacking):
    sets = {frozenset(paths(model)) for model in grace_keeley_models(which).values()}
    assert len(sets) == 41
    assert {len(TRUE - each) for each in sets} == {lacking, lacking + 1, lacking + 2}


def test_the_scenario_is_the_reference_one(reference):
    import mmproj as mp

    case, data = reference.case("path_model_sets"), grace_keeley()
    expected = multivariate_normal(case["true_mean"], case["true_cov"]).logpdf(data)
    np.testing.assert_allclose(grace_keeley_truth().log_prob(data), expected, rtol=1e-12)
    for which, listed in case["sets"].items():
        ours = grace_keeley_models(which)
        for each in listed:
            theirs = mp.sem(each["syntax"])
            assert paths(theirs) == paths(ours[each["name"]])
            assert len(theirs.structure.parameters) == each["K"]


def test_bad_arguments():
    with pytest.raises(ValueError, match="whole number"):
        grace_keeley(2.5)
    with pytest.raises(ValueError, match="all_wrong"):
        grace_keeley_models("close")


def test_the_truth_scores_a_long_table_as_scipy_does():
    data, truth = grace_keeley(80_001), grace_keeley_truth()
    errors, columns = data.copy(), list(data)
    for label, slope in truth.params.items():
        effect, _, cause = label.partition(" ~ ")
        if cause in columns:
            errors[effect] -= slope * data[cause]
    scales = np.sqrt([truth.params[f"{name} ~~ {name}"] for name in columns])
    np.testing.assert_allclose(truth.log_prob(data), norm.logpdf(errors, 0, scales).sum(axis=1))


def test_changing_an_example_table_leaves_the_next_as_it_was():
    for load in (penguins, grace_keeley):
        first, kept = load(), load().copy()
        first.iloc[0, 2], first.columns.name = 0, "changed"
        assert load().equals(kept) and load().columns.name is None
