"""River estimators with known predictions or injected faults."""

import os
import time

from river import base, tree

UPGRADE_VARIABLE = "TEST_UPGRADE_FAULT"


class BaseRateClassifier(base.Classifier):
    """Predicts the fraction of positives in its training labels, for any input."""

    def __init__(self):
        self.row_count, self.positive_count = 2, 1

    def learn_one(self, x, y):
        self.row_count, self.positive_count = self.row_count + 1, self.positive_count + y

    def predict_proba_one(self, x):
        probability = self.positive_count / self.row_count
        return {True: probability, False: 1 - probability}


class SlowClassifier(BaseRateClassifier):
    """Takes 5 ms of real time for each training row."""

    def learn_one(self, x, y):
        time.sleep(0.005)
        super().learn_one(x, y)


class FailingClassifier(tree.HoeffdingTreeClassifier):
    """After `remaining_rows` training rows, fails in the operation `fault`: train, predict or pickle."""

    def __init__(self, remaining_rows=100, fault="train"):
        super().__init__(grace_period=50, delta=0.01)
        self.remaining_rows, self.fault = remaining_rows, fault

    def learn_one(self, x, y):
        self.remaining_rows -= 1
        if self.remaining_rows < 0 and self.fault == "train":
            raise RuntimeError("injected fault")
        if self.remaining_rows < 0 and self.fault == "pickle":
            self.unpicklable = lambda: None
        super().learn_one(x, y)

    def predict_proba_one(self, x):
        if self.remaining_rows < 0 and self.fault == "predict":
            return {True: float("nan"), False: 0.5}
        return super().predict_proba_one(x)


class UpgradedClassifier(BaseRateClassifier):
    """If `UPGRADE_VARIABLE` is `load` or `train`, a new version in which that fails for an old pickle."""

    def __init__(self):
        super().__init__()
        self.version = os.environ.get(UPGRADE_VARIABLE)

    def __setstate__(self, state):
        if os.environ.get(UPGRADE_VARIABLE) == "load" != state["version"]:
            raise ModuleNotFoundError("No module named 'removed_module'")
        vars(self).update(state)

    def learn_one(self, x, y):
        if self.version != os.environ.get(UPGRADE_VARIABLE):
            raise AttributeError("no attribute 'added_attribute'")
        super().learn_one(x, y)
