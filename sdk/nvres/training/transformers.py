"""nvres for the Trainer of Hugging Face Transformers. Needs `pip install 'nvres[transformers]'`."""

from typing import Any

from nvres.rank.runtime import get_runtime
from nvres.training.trainers.adapter import Origin, SaveWatch, TrainerAdapter, figures_of_findings

try:
    from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState
    from transformers.utils.logging import get_logger
except ImportError as error:
    raise ImportError(f"{error}; run: pip install 'nvres[transformers]'") from error

__all__ = ["Callback"]

_log = get_logger("transformers.nvres")
_NOT_LOADED = "train() loaded no checkpoint; pass the newest as resume_from_checkpoint"


class Callback(TrainerCallback):
    """Times sections and steps, logs findings, and saves before an operator's restart.

    Findings go in the trainer's log history. With `trainer` they also reach its `report_to`
    integrations, to which a callback has no other way.
    """

    _origin = Origin.SCRIPT

    def __init__(self, trainer: Trainer | None = None) -> None:
        self._trainer = trainer
        self._adapter: TrainerAdapter | None = None
        self._saving = self._logged = False
        self._watch: SaveWatch | None = None

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self._adapter = TrainerAdapter(
            state.global_step, _NOT_LOADED, get_runtime(), args.device, self._origin
        )
        self._saving = False

    def on_step_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self._end_watch()  # Some strategies overrule a callback's wish to save.
        # Findings are logged here because logging at the step's end would cancel the trainer's own.
        if self._adapter is None or not state.is_world_process_zero:
            return
        new_findings = self._adapter.new_findings()
        for line in new_findings or ():
            _log.warning("nvres: %s", line)
        if new_findings is not None or (self._logged and self._origin is Origin.SCRIPT):
            self._log(figures_of_findings(get_runtime()), state)
        self._logged = False

    def _log(self, figures: dict[str, float], state: TrainerState) -> None:
        if (trainer := self._trainer) is None:
            state.log_history.append({**figures, "step": state.global_step})
        elif self._origin is Origin.SCRIPT:
            trainer.log(figures)
        else:
            # The script's own `log` or `on_log` may count on being called on all ranks.
            for each in trainer.callback_handler.callbacks:
                if type(each).__module__.startswith("transformers.integrations"):
                    each.on_log(
                        trainer.args, state, trainer.control, model=trainer.model, logs=figures
                    )

    def on_pre_optimizer_step(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if self._adapter:
            self._adapter.before_update()

    def on_step_end(
        self, args: Any, state: TrainerState, control: TrainerControl, **details: Any
    ) -> None:
        if self._adapter is None:
            return
        self._saving |= self._adapter.end_step(state.global_step)
        if self._saving and self._adapter.may_save(details["model"], state.global_step):
            control.should_save, self._watch = True, SaveWatch(get_runtime())
        elif self._saving:
            self._await_restart(self._adapter)

    def on_log(self, args: Any, state: TrainerState, control: Any, **details: Any) -> None:
        # While there are findings, their cost is logged as often as the loss.
        self._logged = "loss" in (details.get("logs") or ()) and bool(get_runtime().findings)

    def on_save(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if self._adapter and self._saving:
            self._await_restart(self._adapter)

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self._end_watch()
        self._adapter = None

    def _await_restart(self, adapter: TrainerAdapter) -> None:
        self._saving = False
        self._end_watch()
        adapter.saved()

    def _end_watch(self) -> None:
        if self._watch:
            self._watch.close()
        self._watch = None
