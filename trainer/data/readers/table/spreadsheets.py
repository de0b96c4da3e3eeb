"""The one table of a workbook, as cells."""

from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

import python_calamine

from trainer.data.readers.table.cells import Lines, as_cell, is_fraction
from trainer.data.readers.table.layout import SAMPLE_ROWS, Format, find_layout, name_key
from trainer.errors import Refused, suggest


class Sheet(Lines):
    def __init__(self, path: Path, options: Format, sought: Collection[str]) -> None:
        self.path = path
        try:
            book = python_calamine.load_workbook(path)
            if options.sheet and options.sheet not in book.sheet_names:
                hint = suggest(options.sheet, book.sheet_names)
                raise Refused(f"data.sheet: {path} has no sheet {options.sheet!r}. {hint}")
            names = [options.sheet] if options.sheet else book.sheet_names
            sheets = {name: book.get_sheet_by_name(name) for name in names}
        except (python_calamine.CalamineError, OSError) as error:
            raise Refused(f"Cannot read {path}: {error}.") from None
        tables = [name for name, sheet in sheets.items() if sheet.height > 1 and sheet.width > 1] or list(sheets)[:1]
        if len(tables) > 1:
            raise Refused(f"{path} has several sheets: {', '.join(tables)}. Choose one with data.sheet.")
        sheet = sheets[tables[0]]
        values = sheet.to_python()
        self.rows = [[as_cell(value, options.decimal) for value in row] for row in values]
        self.first_line = 1 + (sheet.start[0] if sheet.start else 0)
        self.layout = find_layout(path, self.rows[:SAMPLE_ROWS], options.header, options.names, sought)
        columns = zip(self.layout.names, zip(*values, strict=True), strict=False)
        self.typed_fractions = {name_key(name) for name, column in columns if any(map(is_fraction, column))}

    def _numbered_rows(self) -> Iterator[tuple[int, list[str]]]:
        return islice(enumerate(self.rows, self.first_line), self.layout.skipped, None)
