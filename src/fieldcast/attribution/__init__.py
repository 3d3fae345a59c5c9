"""Attribution of a forecast value to its inputs.

Older lags are omitted once their combined effect is below 0.01% of the largest anomaly, and an explanation is limited
to 2^26 input values. The effect of an imputed value is assigned to the values that it was imputed from.

Integrated gradients use 16, 64 or 256 Gauss-Legendre points, until the network's part is accurate to 0.2%. If a bound
limits the forecast, all effects are scaled equally. Occlusion repeatedly halves the blocks with the largest effects, so
opposite effects within an unresolved block can cancel.
"""
