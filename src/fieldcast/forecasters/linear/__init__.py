"""Linear regression forecasters.

`linear` has separate ridge penalties for the target's lags, the other variables and the neighbors. They are selected by
five-fold blocked cross-validation, with a preference for fewer inputs. Large records are sampled.

`multiscale` has one penalty per feature group, and omits a group that does not improve cross-validation. The groups are
the target's history (up to 48 steps); means over up to five longer spans; nearby cells, or the six nearest and four
most predictive stations; the domain mean over four spans; other variables and known inputs; the last seven values at
the same time of day, week or year; the recent amplitude of the climatological cycle; and interactions with the calendar
and with location features. It reads 32 histories, or a quarter of the record if that is less.

`var` first regresses out the known inputs at the current and three earlier steps, and imputes missing values from each
series' last value and the other locations. Its ridge shrinks toward independent autoregressions, more strongly at
longer lags. Roots outside the unit circle are damped. Its uncalibrated quantiles are Gaussian, and do not widen for
missing values at the origin.
"""
