"""Statistics and diagnostics of a table or a fit. The report package formats them."""
