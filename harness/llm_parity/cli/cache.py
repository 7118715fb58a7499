"""`parity cache`."""

from typing import Annotated

import typer

cache = typer.Typer(help="List or prune the cache. PARITY_CACHE moves it.", no_args_is_help=True, rich_markup_mode=None)


@cache.command("list")
def list_entries() -> None:
    """Show each entry, with its size and the time since it was used."""
    from llm_parity.report import terminal
    from llm_parity.system.cache import area, entries

    cached = entries()
    rows = (
        [f"{item.path.parent.name}/{item.path.name}", f"{item.size / 1e6:,.0f}", f"{item.idle_days:.1f}"]
        for item in cached
    )
    terminal.show_table(("entry", "MB", "days idle"), rows)
    terminal.show(f"{sum(item.size for item in cached) / 1e9:.1f} GB in {area('tmp').parent}")


@cache.command()
def prune(
    idle_days: Annotated[float, typer.Option(help="Remove what has been idle this long.", metavar="N", min=0)] = 14,
    keep_gb: Annotated[float | None, typer.Option(help="Then the oldest, down to this.", metavar="N", min=0)] = None,
) -> None:
    """Remove derived checkpoints, engine environments and trials. What a run is using stays."""
    from llm_parity.report import terminal
    from llm_parity.system import cache as stored

    removed = stored.prune(idle_days, float("inf") if keep_gb is None else keep_gb * 1e9)
    terminal.show(f"Removed {len(removed)} entries, {sum(item.size for item in removed) / 1e9:.1f} GB.")
