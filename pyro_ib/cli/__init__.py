"""The ``pyro-ib`` command."""
