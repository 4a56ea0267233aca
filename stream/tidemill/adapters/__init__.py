"""River and scikit-learn estimators as models of a run."""
