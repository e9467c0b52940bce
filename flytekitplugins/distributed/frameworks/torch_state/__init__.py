"""A rank's torch objects as files and back, for ``save_state()`` and ``load_state()``. Importing it imports torch."""
