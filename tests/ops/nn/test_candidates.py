import numpy as np
from support.differential import Row, rejected, table

TRUE_CLASSES = np.array([[1, 2], [0, 4], [3, 3]])

test_candidates = table(
    Row("AllCandidateSampler", TRUE_CLASSES, num_true=2, num_sampled=5, unique=True),
    Row("ComputeAccidentalHits", TRUE_CLASSES, np.array([3, 1, 7, 1]), num_true=2),
    rejected("ComputeAccidentalHits", TRUE_CLASSES, np.array([3]), num_true=1),
)
