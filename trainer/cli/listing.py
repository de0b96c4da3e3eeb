"""`trainer list`."""

from trainer.cli.arguments import Arguments
from trainer.config.files import SearchPath, summary
from trainer.errors import Refused
from trainer.report.text import console, plain, table


def run_list(arguments: Arguments) -> int:
    if arguments.words:
        raise Refused("`trainer list` takes nothing more.")
    search, listing = SearchPath.usual(), table("", "")
    for group in ["", *search.groups()]:
        for option, path in search.options(group).items():
            listing.add_row(plain(f"{group or 'config'}={option}", "bold"), plain(summary(path)))
        listing.add_row()
    console().print(listing)
    return 0
