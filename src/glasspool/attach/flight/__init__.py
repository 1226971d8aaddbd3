"""A flight record on disk: its format, its thinning with age, and how many are kept."""
