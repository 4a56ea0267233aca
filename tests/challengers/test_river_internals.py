"""The private River attributes that `RiverEstimator` reads. A failure means that River has changed them."""

import pytest
from river import base, forest, linear_model, tree
from river.tree.hoeffding_tree import HoeffdingTree


@pytest.mark.parametrize(
    "model",
    [tree.HoeffdingTreeClassifier(), tree.HoeffdingTreeRegressor(), forest.ARFClassifier(n_models=1, seed=0)],
    ids=lambda model: type(model).__name__,
)
def test_hoeffding_trees_expose_their_root_node(model):
    is_classifier = isinstance(model, base.Classifier)
    for index in range(1000):
        label = index % 10 > 4
        model.learn_one({0: float(index % 10)}, label if is_classifier else float(label))
    (member,) = getattr(model, "models", [model])
    assert isinstance(member, HoeffdingTree)
    node = member._root_for_inspection()
    assert node.feature == 0
    while hasattr(node, "children"):
        node = node.children[0]
    assert node.total_weight > 0
    assert isinstance(node.stats, dict) if is_classifier else 0 <= node.stats.mean.get() <= 1


def test_classifiers_declare_multiclass_support():
    assert tree.HoeffdingTreeClassifier()._multiclass
    assert not linear_model.LogisticRegression()._multiclass
