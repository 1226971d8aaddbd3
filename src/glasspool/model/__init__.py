"""Plain data: options, errors, snapshots and text. Nothing here knows the engine."""
