"""The kill matrix: its rows, and the Parquet files that hold them."""
