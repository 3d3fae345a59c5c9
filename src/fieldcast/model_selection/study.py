"""The trials of a search, kept in an Optuna study that can be resumed, and the sampling of the next trial."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import BaseModel

from fieldcast.core.errors import OptionError, summarize_exception
from fieldcast.core.optional import import_optional
from fieldcast.model_selection.search_space import Dimension, Range, SearchSpace
from fieldcast.runtime.atomic_write import PathLike, check_writable
from fieldcast.runtime.fingerprint import RunFingerprint
from fieldcast.runtime.run_store import RunStore, make_damaged_file_error

if TYPE_CHECKING:
    import optuna

_STUDY_NAME = "fieldcast"
_RANDOM_TRIALS = 8
_TPE_ATTEMPTS, _MAX_ATTEMPTS = 10, 300


@dataclass
class TuningTrial:
    """The sampled values of one trial, and its result."""

    draws: dict[str, int | float]  # the value for a range, or the index for choices; empty for the defaults
    rmse: float | None  # None if it failed
    seconds: float
    failure: str = ""

    def to_options(self, space: SearchSpace) -> dict[str, Any]:
        return decode_draws(self.draws, space)


class StudyState(BaseModel):
    """The state in a study file. It is also the backend of Optuna's `JournalStorage`.

    Optuna's own file backend could not store the fingerprint before the first trial or refuse an unrelated file, and a
    killed process can leave it locked or with a partial line.
    """

    trial_budget: float | None
    journal: list[dict[str, Any]] = []

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        return self.journal[log_number_from:]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        self.journal.extend(logs)


class Study:
    """The finished trials of a search. They are saved after each trial, so a killed process loses one at most."""

    def __init__(self, space: SearchSpace, state: StudyState, store: RunStore[StudyState] | None) -> None:
        self.space, self.store, self._state = space, store, state
        self._optuna = import_optional("optuna", "tune", "Tuning")
        self._distributions = {name: self._to_distribution(dimension) for name, dimension in space.items()}
        self._optuna_study = self._create_optuna_study(storage=self._optuna.storages.JournalStorage(state))
        self.trials = [
            TuningTrial(trial.params, trial.value, **trial.user_attrs) for trial in self._optuna_study.trials
        ]

    @classmethod
    def open(
        cls, path: PathLike | None, fingerprint: RunFingerprint, space: SearchSpace, trial_budget: float | None
    ) -> "Study":
        """Create a study, or resume the one at `path`, which keeps its stored `trial_budget`."""
        if path is None:
            return cls(space, StudyState(trial_budget=trial_budget), None)
        check_writable(path)
        store = RunStore(path, "study", StudyState, fingerprint)
        state = store.load() or StudyState(trial_budget=trial_budget)
        try:
            return cls(space, state, store)
        except (AssertionError, AttributeError, KeyError, TypeError, ValueError) as error:  # Optuna validates nothing
            raise make_damaged_file_error("study", path, summarize_exception(error)) from error

    @property
    def trial_budget(self) -> float | None:
        """The seconds for each fit of a network."""
        return self._state.trial_budget

    def add(self, trial: TuningTrial) -> None:
        """Append `trial` and save the study. Raise `FileError` if another search has changed the file."""
        self._optuna_study.add_trial(self._to_optuna_trial(trial, trial.rmse))
        self.trials.append(trial)
        if self.store is not None:
            self.store.save(self._state)

    def suggest(self, seed: int, check: Callable[[dict[str, Any]], object]) -> dict[str, Any] | None:
        """Return the draws of the next trial, or None if no untried ones are found.

        They depend only on `seed` and the finished trials. Duplicates, and options that `check` rejects, are resampled.
        """
        if not self.trials:
            return {}
        last_error = None
        for draws in self._iter_candidates(seed):
            if all(draws != trial.draws for trial in self.trials):
                try:
                    check(decode_draws(draws, self.space))
                except OptionError as error:
                    last_error = error
                else:
                    return draws
        if last_error and len(self.trials) == 1:
            raise last_error
        return None

    def _iter_candidates(self, seed: int) -> Iterator[dict[str, Any]]:
        """Yield draws from a temporary study, so that rejected candidates are never stored."""
        samplers = self._optuna.samplers
        seed = int(np.random.SeedSequence([seed, len(self.trials)]).generate_state(1)[0])
        study = self._create_optuna_study(sampler=samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed))
        for trial in self.trials:
            if trial.draws:  # a failure counts as the worst result, so that the sampler avoids its neighbors
                study.add_trial(self._to_optuna_trial(trial, np.inf if trial.rmse is None else trial.rmse))
        for attempt in range(_MAX_ATTEMPTS):
            if attempt == _TPE_ATTEMPTS:
                study.sampler = samplers.RandomSampler(seed)
            yield study.ask(self._distributions).params

    def _create_optuna_study(self, **arguments: Any) -> "optuna.Study":
        """Create or load an Optuna study, without the message that Optuna logs."""
        logging = self._optuna.logging
        verbosity = logging.get_verbosity()
        logging.set_verbosity(logging.ERROR)
        try:
            study: optuna.Study = self._optuna.create_study(study_name=_STUDY_NAME, load_if_exists=True, **arguments)
        finally:
            logging.set_verbosity(verbosity)
        return study

    def _to_optuna_trial(self, trial: TuningTrial, value: float | None) -> Any:
        states = self._optuna.trial.TrialState
        return self._optuna.trial.create_trial(
            state=states.FAIL if value is None else states.COMPLETE,
            value=value,
            params=trial.draws,
            distributions={name: self._distributions[name] for name in trial.draws},
            user_attrs={"seconds": trial.seconds, "failure": trial.failure},
        )

    def _to_distribution(self, dimension: Dimension) -> Any:
        """Return the Optuna distribution of `dimension`. Sorted numeric choices are treated as ordinal."""
        distributions = self._optuna.distributions
        if isinstance(dimension, Range):
            kind = distributions.IntDistribution if isinstance(dimension.low, int) else distributions.FloatDistribution
            return kind(dimension.low, dimension.high, log=dimension.log)
        if all(type(choice) in (int, float) for choice in dimension) and list(dimension) == sorted(dimension):
            return distributions.IntDistribution(0, len(dimension) - 1)
        return distributions.CategoricalDistribution(range(len(dimension)))


def decode_draws(draws: Mapping[str, Any], space: SearchSpace) -> dict[str, Any]:
    """Convert `draws` to option values: look up choices, and round floats to three significant digits."""

    def decode_value(dimension: Dimension, drawn: Any) -> Any:
        if not isinstance(dimension, Range):
            return dimension[drawn]
        rounded = min(max(float(f"{drawn:.3g}"), dimension.low), dimension.high)
        return drawn if isinstance(dimension.low, int) else rounded

    return {name: decode_value(space[name], drawn) for name, drawn in draws.items()}
