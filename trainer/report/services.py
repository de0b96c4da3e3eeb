"""TensorBoard, MLflow and Weights & Biases, each as a `Logger`."""

import os
import time
import uuid
from pathlib import Path
from typing import Any, Protocol

import platformdirs
from filelock import FileLock

from trainer import disk
from trainer.store.metrics_log import Row
from trainer.store.result import Result


class Logger(Protocol):
    def open(self, folder: Path, config: dict[str, Any], step: int) -> None:
        """`config` has dotted keys. `step` is above zero on resume, and later steps may have been logged before."""

    def log(self, step: int, values: Row) -> None: ...

    def close(self, result: Result) -> None: ...


class TensorBoard:
    def open(self, folder: Path, config: dict[str, Any], step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Event files are read in order of name, and a name begins with the second.
        if any((folder / "tensorboard").glob(f"*.{int(time.time())}.*")):
            time.sleep(1)
        self.writer = SummaryWriter(folder / "tensorboard", purge_step=step + 1, flush_secs=10)

    def log(self, step: int, values: Row) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)

    def close(self, result: Result) -> None:
        for name, value in _test_metrics(result).items():
            self.writer.add_scalar(name, value, result.steps)
        self.writer.close()


class MLflow:
    """Logs to MLFLOW_TRACKING_URI or, without it, to mlflow.db in the folder where the run began."""

    def open(self, folder: Path, config: dict[str, Any], step: int) -> None:
        import mlflow

        note = folder / "mlflow.json"
        saved = disk.read_json(note) if note.exists() else {"database": os.path.abspath("mlflow.db")}
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or config["run.name"]
        # Trials that start together would each try to create the database and the experiment.
        with FileLock(platformdirs.user_state_path("trainer", ensure_exists=True) / "mlflow.lock"):
            self.client = mlflow.MlflowClient(os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{saved['database']}")
            experiment = self.client.get_experiment_by_name(name)
            experiment_id = experiment.experiment_id if experiment else self.client.create_experiment(name)
        if "run" not in saved:
            saved["run"] = self.client.create_run(experiment_id, run_name=folder.name).info.run_id
            disk.write_json(note, saved)
            parameters = [mlflow.entities.Param(key, str(value)) for key, value in config.items()]
            self.client.log_batch(saved["run"], params=parameters)
        self.run = saved["run"]
        self.client.update_run(self.run, status="RUNNING")
        self.logged_up_to = max((metric.step for metric in self.client.get_metric_history(self.run, "lr")), default=0)

    def log(self, step: int, values: Row) -> None:
        if step > self.logged_up_to:  # steps taken again after a kill give the values that are there already
            self._send(step, values)

    def close(self, result: Result) -> None:
        self._send(result.steps, _test_metrics(result))
        self.client.set_terminated(self.run, {"failed": "FAILED", "paused": "KILLED"}.get(result.status, "FINISHED"))

    def _send(self, step: int, values: Row) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        self.client.log_batch(self.run, metrics=[Metric(name, value, now, step) for name, value in values.items()])


class WeightsAndBiases:
    def open(self, folder: Path, config: dict[str, Any], step: int) -> None:
        import wandb

        note = folder / "wandb.json"
        if not note.exists():
            disk.write_json(note, {"run": uuid.uuid4().hex[:12]})
        project = os.environ.get("WANDB_PROJECT") or config["run.name"]
        identity, quiet = disk.read_json(note)["run"], wandb.Settings(silent=True, console="off")
        self.run = wandb.init(
            project=project, name=folder.name, id=identity, resume="allow", dir=folder, config=config, settings=quiet
        )

    def log(self, step: int, values: Row) -> None:
        self.run.log(values, step=step, commit=True)

    def close(self, result: Result) -> None:
        self.run.summary.update(_test_metrics(result))
        self.run.finish(exit_code=int(result.status == "failed"))


SERVICES: dict[str, type[Logger]] = {"tensorboard": TensorBoard, "mlflow": MLflow, "wandb": WeightsAndBiases}


def _test_metrics(result: Result) -> Row:
    return {name: value for name, value in result.metrics.items() if name.startswith("test/")}
