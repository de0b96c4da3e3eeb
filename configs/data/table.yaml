# Rows in CSV, TSV, Parquet, JSON Lines or xlsx files.
_target_: trainer.data.sources.table.Table
