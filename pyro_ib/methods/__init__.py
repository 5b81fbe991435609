"""Where each model meets its guide."""
