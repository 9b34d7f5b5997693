"""``validate``, ``test`` and ``predict``: use a checkpoint."""

from pathlib import Path

from ..lightning import PredictionWriter
from ..lightning.predictions import TABLE
from .job import Job
from .options import Options


def evaluate(options: Options) -> None:
    """Score a split, and say what it held."""
    if options.config.cv and not options.config.config:  # a run's own file may be given again
        raise ValueError(f"--cv is for fit, not for {options.command}.")
    job, testing = Job(options), options.command == "test"
    model = job.model()
    job.data.share("test" if testing else "val")  # it refuses a split without samples
    trainer = job.trainer()
    run = trainer.test if testing else trainer.validate
    run(model, datamodule=job.data, verbose=options.config.verbose, **job.restore)
    trainer.print(job.data)


def predict(options: Options) -> None:
    """Write the predictions, and say where."""
    job, writer = Job(options), PredictionWriter(**options.given("output"))
    model, trainer = job.model(), job.trainer(logger=False)
    trainer.callbacks.append(writer)  # type: ignore[attr-defined]
    keep = options.config.return_predictions
    trainer.predict(model, datamodule=job.data, return_predictions=keep, **job.restore)
    skipped = [name for source in job.data.sources.values() for name in source.skipped]
    trainer.print(
        f"Wrote {Path(writer.directory, TABLE)}, with {len(job.data.splits['predict']):,} samples.",
        *[f"Files of other types: {len(skipped):,}, such as {name}." for name in skipped[:1]],
        f"For the {writer.what} as a tensor, use "
        f"torch_lot.lightning.read_predictions({str(writer.directory)!r}).",
    )
