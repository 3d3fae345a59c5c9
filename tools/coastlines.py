"""Convert Natural Earth's 1:50m land, as npm's world-atlas holds it, to the file that the maps read.

npm pack world-atlas@2.0.2 && tar xzf world-atlas-2.0.2.tgz && python tools/coastlines.py package/land-50m.json
"""

import json
import sys
from pathlib import Path

import numpy as np

topology = json.loads(Path(sys.argv[1]).read_text())
transform = topology["transform"]
lines = []
for arc in topology["arcs"]:
    points = np.cumsum(arc, axis=0) * transform["scale"] + transform["translate"]
    seams = (np.abs(np.diff(points[:, 0])) > 180) | (np.abs(points[1:, 0]) + np.abs(points[:-1, 0]) > 359.99)
    lines += [line for line in np.split(points, np.flatnonzero(seams) + 1) if len(line) > 1 and line[:, 1].min() > -89]
unit = 0.004  # degrees: about the source's own rounding
steps = np.diff(np.round(np.concatenate(lines) / unit).astype(np.int32), axis=0, prepend=np.zeros((1, 2), np.int32))
path = Path(__file__).parents[1] / "src/fieldcast/reporting/assets/coastlines.npz"
np.savez_compressed(path, steps=steps.T, lengths=[len(line) for line in lines], unit=unit)
