"""Checkpoint resumption and process-group setup for a long fit."""

from dataclasses import replace
from functools import partial

from fieldcast.core.context import FitContext, ProcessGroup
from fieldcast.core.errors import DataError, FileError, format_list, summarize_exception
from fieldcast.core.record import Record
from fieldcast.core.task import ForecastTask
from fieldcast.inference.model import FittedModel, load_model
from fieldcast.runtime.fingerprint import RunFingerprint
from fieldcast.runtime.memory import limit_blas_threads
from fieldcast.runtime.process_group import get_process_rank
from fieldcast.runtime.run_store import make_damaged_file_error
from fieldcast.training.checkpoint import CheckpointDirectory, NetworkCheckpoint
from fieldcast.training.config import FitConfig
from fieldcast.training.data import TrainingData
from fieldcast.training.fingerprint import fingerprint_config, fingerprint_record
from fieldcast.training.runner import build_task, fit_model


@limit_blas_threads()
def fit_resumably(config: FitConfig, data: TrainingData, record: Record, context: FitContext) -> FittedModel:
    """Call `fit_model` with the process group and checkpoint, or load a finished model from the checkpoint."""
    directory, device = config.runtime.checkpoint, config.runtime.device
    fit = partial(fit_model, config, data, record)
    if not config.spec.is_iterative or (directory is None and get_process_rank().size == 1):
        return fit(context)
    task = build_task(config, data, record)
    process_group, fingerprint = _join_process_group(device), _fingerprint_run(config, record, task)
    _check_fingerprints_match(process_group, fingerprint)
    if directory is None:
        return fit(replace(context, process_group=process_group))
    checkpoint = process_group.broadcast_result(lambda: CheckpointDirectory(directory, fingerprint))
    # A model file lacks custom code and the state for a refit, and other machines may be unable to read it.
    can_store_model = (
        config.spec.source is None
        and len(record.time_indices) == len(data.record.time_indices)
        and process_group.size == 1
    )
    if can_store_model and checkpoint.model_path.exists():
        return replace(_load_finished_model(checkpoint, device), input_paths=data.input_paths)
    model = fit(
        replace(
            context,
            process_group=process_group,
            checkpoint=NetworkCheckpoint(checkpoint),
            deadline=context.deadline - checkpoint.training_seconds,
        )
    )
    if can_store_model:
        checkpoint.write(model, checkpoint.model_path)
    return model


def _join_process_group(device: str) -> ProcessGroup:
    if get_process_rank().size == 1:
        return ProcessGroup()
    from fieldcast.forecasters.neural.devices import find_device
    from fieldcast.forecasters.neural.process_group import join_process_group

    return join_process_group(find_device(device))


def _fingerprint_run(config: FitConfig, record: Record, task: ForecastTask) -> RunFingerprint:
    """Return the fingerprint of the data and the options, with the targets and window lengths as resolved."""
    resolved = {"target": record.roles.targets, "history": task.history, "horizon": task.horizon}
    if task.validation_start is not None:
        resolved["the start of validation"] = record.time_axis.format_index(task.validation_start)
    return RunFingerprint.from_values(fingerprint_record(record) | fingerprint_config(config) | resolved)


def _check_fingerprints_match(process_group: ProcessGroup, fingerprint: RunFingerprint) -> None:
    """Raise `DataError` in every process if any has another fingerprint than the main process."""
    differing = fingerprint.find_differences(process_group.broadcast_result(lambda: fingerprint))
    if any(process_group.all_gather(len(differing))[0]):
        detail = f", in {format_list(differing, 4)}" if differing else ""
        raise DataError(f"The processes differ in their data or options{detail}.\nUse the same on every machine.")


def _load_finished_model(checkpoint: CheckpointDirectory, device: str) -> FittedModel:
    try:
        return load_model(checkpoint.model_path, device)
    except FileError as error:
        raise make_damaged_file_error(
            "checkpoint file", checkpoint.model_path, summarize_exception(error.__cause__ or error)
        ) from error
