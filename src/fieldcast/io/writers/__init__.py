"""Writers: one lazily imported module per format.

A writer defines `check_forecast(forecast)`, which reads no values and raises `UnsupportedOutputError`, and
`write_forecast(forecast, path)`, which may assume that the check passed. Both receive the result of
`metadata.add_cf_metadata`.
"""


class UnsupportedOutputError(Exception):
    """A format cannot store a forecast. The message is a clause that follows "Cannot write out.tif:"."""
