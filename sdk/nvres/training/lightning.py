"""nvres for Lightning's Trainer. Needs `pip install 'nvres[lightning]'`."""

from nvres.training.trainers.lightning import LightningHooks

try:
    import lightning.pytorch as pl
except ImportError as error:
    raise ImportError(f"{error}; run: pip install 'nvres[lightning]'") from error

__all__ = ["Callback"]


class Callback(LightningHooks, pl.Callback):
    """Times sections and steps, logs findings, and saves before an operator's restart.

    The checkpoint goes to `path`, by default `last.ckpt` in the ModelCheckpoint's folder. After a
    restart, `fit` goes on from the newest checkpoint of this run, wherever that is.
    """
