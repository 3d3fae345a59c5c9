"""The catalog of models and their settings."""

import pandas as pd

from fieldcast.forecasters.registry import MODELS, get_model_spec


def models(name: str | None = None) -> pd.DataFrame:
    """List the models, or the settings of one.

    Parameters
    ----------
    name
        A model whose own settings to list. `fit` accepts each as a keyword.

    Returns
    -------
    pandas.DataFrame
        One row per model, indexed by name; or one per setting, with its `default` and `meaning`.

    Raises
    ------
    OptionError
        If there is no model `name`.

    Examples
    --------
    >>> catalog = fc.models()
    >>> settings = fc.models("linear")
    """
    if name is not None:
        return _list_settings(name)
    rows = {
        spec.name: {
            "family": spec.family,
            "data": "grids, stations" if spec.stations else "grids",
            "inputs": ", ".join(spec.inputs),
            "summary": spec.summary,
            "cost": spec.cost,
            "choose": spec.choose,
            "paper": spec.paper,
            "departs": spec.departs,
        }
        for spec in MODELS.values()
    }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("model")


def _list_settings(name: str) -> pd.DataFrame:
    from fieldcast.training.config import list_model_settings_classes

    groups = list_model_settings_classes(get_model_spec(name), None)
    rows = [(key, field.default, field.description) for group in groups for key, field in group.model_fields.items()]
    return pd.DataFrame(rows, columns=["setting", "default", "meaning"], dtype=object).set_index("setting")
