# Rows in CSV, TSV, Parquet, JSON Lines or xlsx files.
_target_: trainer.data.table.source.Table
