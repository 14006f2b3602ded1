"""One rank's part of a ZeroRedundancyOptimizer, whose own `state_dict` needs all ranks."""

from typing import Any

from torch.optim import Optimizer

from nvres.wire.errors import NvresError


def is_zero(obj: object) -> bool:
    return any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(obj).__mro__)


class ZeroShard(Optimizer):
    """Looks like an optimizer of all parameters that has state only for those of this rank.

    Parameters keep their numbers among all, so that another world can divide them anew.
    """

    def __init__(self, name: str, zero: Any) -> None:
        if not isinstance(getattr(zero, "optim", None), Optimizer):
            raise NvresError(f"Resume can't keep {name} with overlap_with_ddp; turn that off")
        self.optimizer = zero
        """The one that the script steps."""

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self.optimizer.optim.state

    @property
    def param_groups(self) -> Any:  # type: ignore[override]
        return self.optimizer.param_groups

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        numbers = _numbers(self.optimizer)
        groups = [
            group | {"params": [numbers[id(each)] for each in group["params"]]}
            for group in self.param_groups
        ]
        state = {numbers[id(parameter)]: values for parameter, values in self.state.items()}
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        inner, numbers, saved = self.optimizer.optim, _numbers(self.optimizer), state_dict["state"]
        own = inner.state_dict()
        for groups in (self.param_groups, own["param_groups"]):
            for group, settings in zip(groups, state_dict["param_groups"], strict=True):
                group.update({name: each for name, each in settings.items() if name != "params"})
        own["state"] = {
            n: saved[numbers[p]] for p, n in _numbers(inner).items() if numbers[p] in saved
        }
        inner.load_state_dict(own)

    def own_part(self, state_dicts: list[dict[str, Any]]) -> dict[str, Any]:
        """This rank's state, out of those of all ranks of another world."""
        numbers = _numbers(self.optimizer)
        own = {numbers[parameter] for parameter in _numbers(self.optimizer.optim)}
        states = (item for each in state_dicts for item in each["state"].items())
        return state_dicts[0] | {"state": {n: values for n, values in states if n in own}}


def _numbers(optimizer: Any) -> dict[int, int]:
    """Each parameter's number in a `state_dict`, by its id."""
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    return {id(parameter): number for number, parameter in enumerate(parameters)}
