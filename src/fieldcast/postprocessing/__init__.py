"""Products computed from an ensemble forecast.

A member that equals a tercile is divided between the adjacent categories, so that each category holds a third of the
reference. The k-th of m members is the quantile k / (m + 1). A regional mean of the reference uses only the locations
that have a forecast, and skips steps at which under 80% of that area is observed.
"""
