"""The name, label, units and parameters of every column that a table of scores can have."""

from dataclasses import dataclass
from enum import Enum, auto

from fieldcast.data.variables import format_threshold


class MetricUnits(Enum):
    """How the units of a metric follow from those of its target."""

    DIMENSIONLESS = auto()
    PERCENT = auto()
    TARGET = auto()
    TARGET_SQUARED = auto()


@dataclass(frozen=True)
class MetricSpec:
    """A metric's identity. Its column name and its label are both derived from these fields.

    Attributes
    ----------
    name
        The column name, without parameters.
    title
        The label, without parameters.
    units
        The units, relative to those of the target.
    is_tabulated
        Whether printed tables show it. DataFrames, JSON and CSV files have every column.
    threshold
        The value whose exceedance is the event that is scored.
    window
        The side of a neighborhood, in cells.
    bin_number
        The bin of a histogram, from 1.
    """

    name: str
    title: str
    units: MetricUnits = MetricUnits.DIMENSIONLESS
    is_tabulated: bool = True
    threshold: float | None = None
    window: int | None = None
    bin_number: int | None = None

    @property
    def column(self) -> str:
        """The name in DataFrames, JSON and files, such as `fss_5_9`."""
        threshold = None if self.threshold is None else format_threshold(self.threshold)
        parts = (self.name, threshold, self.window, self.bin_number)
        return "_".join(str(part) for part in parts if part is not None)

    @property
    def label(self) -> str:
        """The name in printed tables and plots, such as "FSS, above 5, 9 x 9"."""
        parts = [self.title]
        if self.threshold is not None:
            parts.append(f"above {format_threshold(self.threshold)}")
        if self.window is not None:
            parts.append(f"{self.window} x {self.window}")
        if self.bin_number is not None:
            parts.append(f"bin {self.bin_number}")
        return ", ".join(parts)

    def format_heading(self, target_units: str) -> str:
        """Return the label, followed by `target_units` if the metric is in those units."""
        if target_units and self.units is MetricUnits.TARGET:
            return f"{self.label} ({target_units})"
        return self.label

    def format_cf_units(self, target_units: str) -> str:
        """Return the metric's `units` attribute, which is empty if it depends on empty `target_units`."""
        match self.units:
            case MetricUnits.DIMENSIONLESS:
                return "1"
            case MetricUnits.PERCENT:
                return "%"
            case MetricUnits.TARGET:
                return target_units
            case MetricUnits.TARGET_SQUARED:
                return f"({target_units})^2" if target_units else ""


MSE = MetricSpec("mse", "MSE", MetricUnits.TARGET_SQUARED, is_tabulated=False)
RMSE = MetricSpec("rmse", "RMSE", MetricUnits.TARGET)
MAE = MetricSpec("mae", "MAE", MetricUnits.TARGET)
BIAS = MetricSpec("bias", "bias", MetricUnits.TARGET)
MAPE = MetricSpec("mape", "MAPE (%)", MetricUnits.PERCENT)
R2 = MetricSpec("r2", "R2")
ACC = MetricSpec("acc", "ACC")

CSI = MetricSpec("csi", "CSI")
POD = MetricSpec("pod", "POD")
FAR = MetricSpec("far", "FAR")
FSS = MetricSpec("fss", "FSS")

CRPS = MetricSpec("crps", "CRPS", MetricUnits.TARGET)
PINBALL = MetricSpec("pinball", "pinball loss", MetricUnits.TARGET)
COVERAGE = MetricSpec("coverage", "coverage")
WIDTH = MetricSpec("width", "interval width", MetricUnits.TARGET)
SPREAD = MetricSpec("spread", "spread", MetricUnits.TARGET)
SPREAD_SKILL = MetricSpec("spread_skill", "spread / skill")
RANK = MetricSpec("rank", "rank frequency", is_tabulated=False)
BRIER = MetricSpec("brier", "Brier")
RPSS = MetricSpec("rpss", "RPSS")

FRAME_MSE = MetricSpec("frame_mse", "MSE, frame sum", MetricUnits.TARGET_SQUARED)
FRAME_MAE = MetricSpec("frame_mae", "MAE, frame sum", MetricUnits.TARGET)
SSIM = MetricSpec("ssim", "SSIM")
PSNR = MetricSpec("psnr", "PSNR (dB)")
SPECTRUM_RATIO = MetricSpec("spectrum_ratio", "spectrum ratio")

RANGE_LOW = MetricSpec("range_low", "low end of the data range", MetricUnits.TARGET, is_tabulated=False)
RANGE_HIGH = MetricSpec("range_high", "high end of the data range", MetricUnits.TARGET, is_tabulated=False)
COUNT = MetricSpec("count", "scored values", is_tabulated=False)

DEFAULT_SPECS = (MSE, RMSE, MAE, BIAS, MAPE, R2)
"""The metrics that are computed without being requested."""

FRAME_SPECS = (FRAME_MSE, FRAME_MAE, SSIM, PSNR, SPECTRUM_RATIO)
"""The metrics of entire frames."""
