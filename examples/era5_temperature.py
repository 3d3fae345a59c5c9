"""Forecast hourly 2 m temperature 12 hours ahead, with the default model.

    python examples/era5_temperature.py era5.grib

The data is "ERA5 hourly data on single levels", from the Copernicus Climate Data Store (cds.climate.copernicus.eu).
Ask for 2 m temperature over your area, at every hour of a month or more, as GRIB or NetCDF.
"""

from argparse import ArgumentParser

import fieldcast as fc

HORIZON = 12

parser = ArgumentParser(description="Forecast hourly 2 m temperature 12 hours ahead.")
parser.add_argument("data", help="a file, directory or glob with the variable t2m")
data = fc.read(parser.parse_args().data, variables="t2m").load()

# Hold out the last hours, so that the plots can show the observations.
past = data.isel(time=slice(-HORIZON))
result = fc.forecast(
    past,
    horizon=HORIZON,
    candidates=["linear", "multiscale", "var"],  # takes seconds; without it, networks are tried too
    quantiles=[0.05, 0.25, 0.75, 0.95],
    metrics="coverage",
    output="era5-forecast.nc",
    report="era5-report.html",
)

print(*result.verdict, *result.notes, sep="\n")
print(result.scores.skill("persistence").round(3))
print(f"The 90% intervals covered {result.scores.overall['coverage'].iloc[0]:.0%} of the held-out values.")

fc.plot.maps(result, data, leads=[6, HORIZON]).savefig("era5-maps.png", dpi=90)
fc.plot.fan(result, data).savefig("era5-fans.png", dpi=90)
