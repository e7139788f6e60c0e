"""Sets a run's health check on its metrics, and its diagnostics on its steps."""

from anygauge.checkpoint.run_folder import RunFolder
from anygauge.data.readers.sources import absolute, short_names
from anygauge.job.hashes import same_fingerprint
from anygauge.losses.supervised import Supervised
from anygauge.training.diagnostics import LayerNorms, SourceLosses
from anygauge.training.learner import Learner
from anygauge.training.reporting.health import Health, reward_health
from anygauge.training.reporting.metrics import Metrics, read_metrics
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.inputs import Inputs
from anygauge.training.run.preflight import Checked


def set_up_diagnostics(inputs: Inputs, learner: Learner) -> LayerNorms | None:
    """Every step then measures each source's loss. The result is for the steps that are to measure the layers."""
    engine, sources = learner.engine, inputs.datasets.train.source_names
    if len(sources) > 1 and isinstance(inputs.loss, Supervised):
        engine.metrics.sources = SourceLosses(short_names(list(map(absolute, sources))))
    if inputs.job.train.log_layers_every is None:
        return None
    return LayerNorms(inputs.model, learner.optimizer, engine.mesh, engine.device)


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
    metrics.listeners += [health.see, *([reward_health(reporter.warn)] if job.grpo.rewards else [])]
    return health
