"""Forecasters built on scikit-learn regressors.

One function, shared by all locations, predicts every lead directly. A random forest serves all leads and targets,
whereas boosting and custom regressors are fitted separately for each. `svr` weights its inputs by their importance in a
few small trees.

The default sample is 30,000 cases for the forest, 60,000 for boosting, 3,000 for `svr` and 5,000 for a custom
regressor. It has at most 100 cases per time step, and shrinks once inputs times outputs exceed 600. Under a time budget
it is tripled for as long as the next fit is expected to finish in time.
"""
