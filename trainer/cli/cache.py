"""`trainer cache`."""

from trainer.cli.arguments import Arguments
from trainer.data import cache
from trainer.errors import Refused
from trainer.report.text import console, plain, table


def run_cache(arguments: Arguments) -> int:
    words = [str(path) for path in arguments.paths]
    if arguments.overrides or words not in ([], ["list"], ["clear"]):
        raise Refused("`trainer cache` lists the cache, and `trainer cache clear` empties it.")
    entries = cache.entries()
    if words == ["clear"]:
        cache.clear()
        in_use = cache.entries()
        removed = [entry for entry in entries if entry not in in_use]
        console().print(plain(f"Removed {_total(removed)}"), soft_wrap=True)
        return 0
    listing = table("source", "MB", right=1)
    for name, size in sorted(entries):
        listing.add_row(plain(name), f"{size / 1e6:,.1f}")
    if entries:
        console().print(listing)
    console().print(plain(_total(entries)), soft_wrap=True)
    return 0


def _total(entries: list[tuple[str, int]]) -> str:
    return f"{len(entries):,} entries, {sum(size for _, size in entries) / 1e6:,.1f} MB, in {cache.folder()}"
