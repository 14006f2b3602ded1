"""The script is TRL's own, so the faults come in through the user's sitecustomize."""

from nvres.auto.imports import after_import


def add_faults():
    import transformers.trainer

    import trouble

    def training_step(self, model, *args, plain=transformers.trainer.Trainer.training_step):
        self.control.should_training_stop |= trouble.is_over()
        trouble.disturb()
        return plain(self, model, *args)

    transformers.trainer.Trainer.training_step = training_step


after_import("transformers.trainer", add_faults)
