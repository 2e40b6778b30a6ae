"""The ``lightning-snapshot`` command."""
