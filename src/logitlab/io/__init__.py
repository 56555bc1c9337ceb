"""Table readers for each supported file format, and the CSV and Parquet writers."""
