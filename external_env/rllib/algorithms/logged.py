"""What a logged action means to an algorithm that learns only from its own actions.

Where a rule always acts, as a safety rule does, it is a part of the env, and the policy answers
for whatever follows. Where the rule and the policy take turns, the rule's steps say nothing about
what the policy would earn there, so the critic must not learn from them.
"""

import numpy as np

# A region of the observations is shared if the rule's share of its steps is between these. A rule
# that acts more seldom than that hardly biases the critic, and its reason may be hidden from us.
_SHARED = 0.1, 0.98
# Regions are told apart only if that gains so many bits, which chance does not give.
_SIGNIFICANT_BITS = 14
_MOST_ENTRIES = 64
_ROWS_FOR_EACH_WEIGHT = 10


def takes_turns(observations: np.ndarray, is_logged: np.ndarray) -> np.ndarray:
    """Returns for each step whether it was logged in a state in which the policy acts too."""
    if is_logged.all() or not is_logged.any():
        return np.zeros_like(is_logged)
    # These take a second to import.
    from sklearn.linear_model import LogisticRegression
    from sklearn.tree import DecisionTreeClassifier

    rows = observations.reshape(len(is_logged), -1).astype(float)
    # The tree takes values that are closer than 1e-7 for equal.
    rows = (rows - rows.min(0)) / np.maximum(np.ptp(rows, axis=0), 1e-300)
    if rows.shape[1] < min(_MOST_ENTRIES, len(rows) / _ROWS_FOR_EACH_WEIGHT):
        # A rule may look at a sum of readings, and the tree splits on one at a time.
        linear = LogisticRegression(C=1e6, solver="liblinear", random_state=0).fit(rows, is_logged)
        rows = np.column_stack([rows, linear.decision_function(rows)])
    regions = DecisionTreeClassifier(
        criterion="entropy",
        min_impurity_decrease=_SIGNIFICANT_BITS / len(rows),
        max_features=min(rows.shape[1], _MOST_ENTRIES),
        random_state=0,
    )
    share = regions.fit(rows, is_logged).predict_proba(rows)[:, 1]
    return np.asarray(is_logged & (_SHARED[0] < share) & (share < _SHARED[1]))
