"""``Pair``, and what is read from the traces of its model and guide."""
