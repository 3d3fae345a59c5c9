"""Nowcast rain from radar by optical flow, with the probability of rain.

    python examples/radar.py radar.nc

The data is a few hours of radar rain on a grid, as amounts per step. KNMI publishes the Dutch composite, every five
minutes, at dataplatform.knmi.nl, and github.com/pySTEPS/pysteps-data has samples from several countries.
"""

from argparse import ArgumentParser

import fieldcast as fc

HORIZON = 6

parser = ArgumentParser(description="Nowcast rain from radar by optical flow.")
parser.add_argument("data", help="a file, directory or glob with one variable of rain")
parser.add_argument("--wet", type=float, default=0.05, help="the amount in a step above which it counts as raining")
arguments = parser.parse_args()
data = fc.read(arguments.data).load()

# Hold out the last frames, so that the plot can show the observations.
past = data.isel(time=slice(-HORIZON))

# Fit on the first two thirds. `evaluate` then scores only the rest, against persistence.
model = fc.fit(past.isel(time=slice(past.sizes["time"] * 2 // 3)), "optical-flow", history=4, horizon=HORIZON)
scores = fc.evaluate(model, past, metrics=["csi", "fss"], thresholds=[arguments.wet], windows=[9], by_lead=False)
print(scores.filter(regex="rmse|csi|fss").round(3))

nowcast = model.predict(past, members=20)
fc.write(fc.products(nowcast, above=arguments.wet), "radar-chance.nc")
fc.plot.maps(nowcast, data, leads=[HORIZON // 2, HORIZON]).savefig("radar-maps.png", dpi=90)
