"""kettle clear-cache."""

import typer


def clear_cache_command() -> None:
    """Remove the cached builds and precompiled headers."""
    from kettle.common.cache import clear
    from kettle.common.cache_dir import default_cache_dir
    from kettle.common.text import visible
    from kettle.executor.host import require_supported_system

    require_supported_system()
    clear(default_cache_dir())
    typer.echo(f"Cleared {visible(str(default_cache_dir()))}")
