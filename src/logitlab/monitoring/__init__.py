"""Compare new rows with the training rows: data drift, population stability and overlap."""
