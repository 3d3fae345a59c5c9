"""Echo state networks.

`linear` forecasts each location first, which preserves the detail that the EOFs omit, and is the only stage that reads
future known inputs and static fields. Each reservoir starts from zero at most `history` steps before the origin, so a
forecast is the same alone and in a backtest. In a deep network, 20 principal components of one layer drive the next.

A readout maps the states, their squares and the last four steps' EOFs to the errors of `linear` at every lead. Each
network has its own reservoir and block bootstrap sample. The mean correction is weighted at each lead by five-fold
cross-validation. A member is one network's forecast plus one of up to 300 out-of-fold error fields, weighted so that
the sum has the variance of the errors.
"""
