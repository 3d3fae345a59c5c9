"""Calibrated quantiles and ensemble members for any forecaster, estimated from its out-of-sample errors.

Errors come from copies of the non-neural stages, refitted before each fold with the full fit's discrete choices. A
network adds its validation errors. Its baseline's earlier errors are reduced by three quarters of the network's
validation gain, not all of it, because the network was selected on those steps. A network that predicts its own spread
uses only validation errors.

Each error is divided by its expected magnitude: the mean error at its lead, times a location factor estimated on other
periods, times a regression on the features in `scale_features`. A location whose last values are missing is treated as
forecast from an earlier origin. For amounts, errors are divided into up to six classes by expected magnitude, each with
its own quantiles, and are limited to about the observed range. The effective sample size is at most 10,000, counts no
more locations than forecasts, and counts only nonzero errors.

Members are random combinations of 8 to 256 stored error fields (about 2 MB), mapped to the marginal distributions of
the quantiles. A model's own members are rescaled toward its error variance by a factor of at most 1.3.

Beyond the fitted horizon, up to 48 out-of-sample forecasts are rolled out for up to eight horizons, except on large
grids and for external forecasts. `auto` and networks with a baseline are represented by their non-neural stages. After
that, the spread grows at the fastest of three rates: that of the later leads, of a random walk, and of the data's
changes at that lag. It never decreases, and stops at the error of anomaly persistence unless it was already larger.
"""
