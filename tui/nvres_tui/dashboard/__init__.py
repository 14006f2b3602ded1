"""The screens of nvres-top."""

from nvres_tui.sources.base import Source

__all__ = ["show", "show_live"]


def show(source: Source, *, ascii_only: bool = False) -> None:
    """Run the dashboard on one source, such as a replay, until the user quits. Closes it."""
    from nvres_tui.dashboard.launch import run

    run(source, ascii_only=ascii_only)


def show_live(job: str | None = None, *, readonly: bool = False, ascii_only: bool = False) -> None:
    """`job` is a name or an address. With several jobs to choose from, a picker opens.

    Raises `NvresError`, before it touches the terminal, if there is nothing to show.
    """
    from nvres_tui.dashboard.launch import run_live

    run_live(job, readonly=readonly, ascii_only=ascii_only)
