"""The store's tables have no models, but Django sends `post_migrate` only if this module exists."""
