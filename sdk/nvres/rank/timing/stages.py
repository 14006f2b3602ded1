"""Finds this rank's pipeline stage. Its peers are the ranks of the same stage.

Along all other dimensions of a mesh, such as tensor and data parallelism, ranks do the same work.
"""

import weakref
import zlib
from typing import Any

from nvres.rank.timing.recorder import Recorder
from nvres.wire import limits
from nvres.wire.text import clip

PIPELINE_DIMENSIONS = ("pp", "pipe", "pipeline", "pipeline_parallel", "stage", "stages")


class Stages:
    """Tells the recorder. A `PipelineStage` that runs is surer than the name of a dimension."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self._layers: dict[int, str] = {}
        """By the index of each stage that this rank has run in this generation."""
        self._resets = recorder.resets

    def note_mesh(self, mesh: Any) -> None:
        self._forget_after_restart()
        if self._layers:
            return
        for place, name in enumerate(mesh.mesh_dim_names or ()):
            if str(name).lower() in PIPELINE_DIMENSIONS and (coordinate := mesh.get_coordinate()):
                self._recorder.pipeline_stage = (
                    f"stage {coordinate[place]}" if mesh.size(place) > 1 else None
                )

    def note_stage(self, stage: Any) -> None:
        """Called for each micro-batch. An interleaved schedule gives a rank several stages."""
        self._forget_after_restart()
        if stage in self._seen:
            return
        self._seen.add(stage)
        self._layers[stage.stage_index] = _describe_layers(stage.submod)
        indices = sorted(self._layers)
        name = clip(f"stage {'+'.join(map(str, indices))}", limits.NAME_CHARS)
        layers = " ".join(self._layers[index] for index in indices)
        self._recorder.pipeline_stage = name if stage.group_size > 1 else None
        self._recorder.stage_layers = zlib.crc32(layers.encode())

    def _forget_after_restart(self) -> None:
        if self._resets != self._recorder.resets:
            self._resets, self._seen, self._layers = self._recorder.resets, weakref.WeakSet(), {}


def _describe_layers(model: Any) -> str:
    """Leaves the layers' names out, since they hold their places in the whole model."""
    kinds = [type(module).__name__ for module in model.modules()]
    return repr((kinds, [(tuple(p.shape), p.requires_grad) for p in model.parameters()]))
