"""One task for each method: its options, its predictions and its sections of the report."""
