"""The terminal dashboard of glasspool. It knows pools only through a `Reader`."""
