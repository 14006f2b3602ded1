import click

from nvres.wire.keys import load_keys


@click.command()
@click.option("--view-only", is_flag=True, help="A key that can watch, and not restart.")
def key(view_only: bool) -> None:
    """Print a key, for NVRES_KEY on hosts that share no home."""
    keys = load_keys()
    click.echo(keys.view_only_text if view_only else keys.text)
