"""What the callbacks for other people's trainers have in common."""

from collections.abc import Callable
from typing import Any

import nvres
from nvres.link.session import SESSION
from nvres.training.peers import Peers
from nvres.training.requests import Vote, await_restart
from nvres.wire.text import plain


class Companion:
    """One for each time that a trainer trains, made once its process group exists."""

    def __init__(self) -> None:
        self._peers = Peers()
        self._vote = Vote(self._peers)
        self._known: set[tuple[str, tuple[int, ...]]] | None = None
        nvres.watch()
        SESSION.declare(saves_on_request=True)

    def end_step(self, number: int, loss: Any = None) -> bool:
        """Whether all ranks are to save now."""
        with nvres.section("checkpoint", kind="wait"):
            [wanted] = self._vote.any(SESSION.save_wanted)
        nvres.step(number=number, loss=loss)
        return wanted

    def saved(self, is_ending: Callable[[], bool] = bool) -> None:
        """Waits for the restart."""
        # Only one rank writes, and the others mustn't report before it has.
        self._peers.highest(0)
        await_restart(is_ending)

    @staticmethod
    def has_findings() -> bool:
        return bool(SESSION.findings)

    def findings(self) -> dict[str, float]:
        """For a logger: how many hold now, and for each kind its cost and its first culprit."""
        figures = {"nvres/findings": float(len(SESSION.findings))}
        for finding in reversed(SESSION.findings):
            if finding.cost is not None:
                figures[f"nvres/{finding.kind}/cost"] = finding.cost
            if finding.ranks:
                figures[f"nvres/{finding.kind}/rank"] = float(finding.ranks[0])
        return figures

    def news(self) -> list[str] | None:
        """The findings that began since the last call, in words. None if nothing has changed."""
        now = {(finding.kind, finding.ranks): finding for finding in SESSION.findings}
        known, self._known = self._known, set(now)
        if known == self._known:
            return None
        fresh = [finding for key, finding in now.items() if key not in (known or ())]
        return [plain(f"{finding.summary}. {finding.advice}") for finding in fresh]
