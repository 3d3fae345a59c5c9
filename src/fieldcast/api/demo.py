"""An end-to-end forecast on simulated data, with a report and a verification plot."""

from pathlib import Path

from fieldcast.api import plot
from fieldcast.api.forecast import ForecastResult, forecast
from fieldcast.core.errors import FileError, summarize_exception
from fieldcast.data.datasets.simulated import simulate_temperature
from fieldcast.io.paths import validate_output_path
from fieldcast.reporting.style import save_figure
from fieldcast.runtime.atomic_write import expand_user_path

_HORIZON = 12


def run_demo(
    output_directory: Path, time_budget: float, command: str | None = None
) -> tuple[ForecastResult, list[Path]]:
    """Forecast simulated temperature, and return the result and the files written to `output_directory`.

    The simulation extends one horizon beyond the model's input, which provides the truth for the plot.
    """
    try:
        expand_user_path(output_directory).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(
            f"Cannot create the directory {output_directory}: {summarize_exception(error)}.\nChoose another."
        ) from error
    forecast_path, image_path, report_path = (
        output_directory / f"simulated-forecast.{extension}" for extension in ("nc", "png", "html")
    )
    validate_output_path(image_path)
    data = simulate_temperature()
    data["lon"] = data["lon"].copy(data=data["lon"].values - 40)  # open ocean, so no real coastline is drawn
    options = {"horizon": _HORIZON, "history": 12, "static": "elevation", "time_budget": time_budget, "progress": True}
    options |= {"output": forecast_path, "report": report_path, "command": command}
    result = forecast(data.isel(time=slice(-_HORIZON)), "mslkstnet", **options)  # type: ignore[arg-type]
    figure = plot.maps(result, data)
    figure.suptitle("Simulated 2 m temperature, forecast by mslkstnet")
    save_figure(figure, image_path)
    written_paths = [forecast_path, image_path]
    if "report" not in result.failures:
        written_paths.append(report_path)
    return result, written_paths
