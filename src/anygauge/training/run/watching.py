"""Sets a run's health check on its metrics."""

from anygauge.checkpoint.run_folder import RunFolder
from anygauge.job.hashes import same_fingerprint
from anygauge.losses.supervised import Supervised
from anygauge.training.reporting.health import Health
from anygauge.training.reporting.metrics import Metrics, read_metrics
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.preflight import Checked


def watch(metrics: Metrics, run: RunFolder, checked: Checked, leads: bool, reporter: Reporter) -> Health:
    """Only the leader has metrics, so on other ranks it hears nothing and says nothing."""
    inputs, job, now = checked.inputs, checked.inputs.job, checked.record.fingerprints
    before = checked.earlier.fingerprints if checked.earlier else {}
    same_data = all(same_fingerprint(old, now.get(name, old)) for name, old in before.items())
    same_data &= not (checked.record.parent or {}).get("changes")  # a branch's log begins with its parent's
    # Mock data has nothing to learn, and an indexer's warm-up leaves the model as it is.
    should_fall = isinstance(inputs.loss, Supervised) and inputs.datasets.train_files and job.train.indexer != "warmup"
    vocabulary = inputs.model.config.vocabulary if should_fall else None
    health = Health(
        job, vocabulary, read_metrics(run) if same_data and leads else None, reporter.warn, job.train.best_metric
    )
    metrics.listeners.append(health.see)
    return health
