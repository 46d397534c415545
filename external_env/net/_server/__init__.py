"""The inside of a ``PolicyServer``. All of it runs on one event loop."""
