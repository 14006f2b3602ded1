"""accelerate ignores its FSDP plugin on CPUs. Importing this makes it do what it does on GPUs."""

from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType


def init(self, *args, fsdp_plugin=None, plain=AcceleratorState.__init__, **kwargs):
    plain(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin:
        self.fsdp_plugin = fsdp_plugin
        self.distributed_type = PartialState().distributed_type = DistributedType.FSDP


AcceleratorState.__init__ = init
