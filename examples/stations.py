"""Model a network of stations with GSTARIMA, and forecast three steps ahead.

    python examples/stations.py wind.csv stations.csv

The first table has a column of dates and a column for each station. The second has each station's name, lat and lon.
Haslett and Raftery's daily wind at 12 Irish stations is such a record: it is the data set `wind` of R's gstat package.
"""

from argparse import ArgumentParser

import fieldcast as fc

HORIZON = 3

parser = ArgumentParser(description="Model a network of stations with GSTARIMA.")
parser.add_argument("values", help="a table of dates and values")
parser.add_argument("stations", help="a table of the stations' coordinates")
arguments = parser.parse_args()
data = fc.read(arguments.values, stations=arguments.stations)

# Hold out the last steps, so that the plot can show the observations.
past = data.isel(time=slice(-HORIZON))

# Compare with the baselines on held-out steps, and check the coverage of the intervals.
ranking = fc.compare(past, ["gstarima"], horizon=HORIZON, metrics="coverage")
print(ranking, end="\n\n")

# Select the orders on all past data, and test the residuals.
identification = fc.identify(past, horizon=HORIZON, plot="stations-residuals.png")
print(identification)
identification.coefficients.to_csv("stations-coefficients.csv", index=False)

forecast = identification.model.predict(past, quantiles=[0.05, 0.25, 0.75, 0.95])
fc.write(forecast, "stations-forecast.csv")
fc.plot.fan(forecast, data).savefig("stations-fans.png", dpi=90)
