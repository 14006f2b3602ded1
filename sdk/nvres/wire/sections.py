"""Names of sections that mean something to more than one part of nvres."""

TRANSFERS = "transfers"
"""Waits for sends and receives, kept apart from collectives since they hold a pipeline's bubble."""
EVALUATION = "evaluation"
"""It includes its forward passes, which would else be taken for a training step's."""
