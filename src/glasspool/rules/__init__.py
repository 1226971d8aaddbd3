"""The limits of a pool, a task or a key. `rule.py` is the seam, and each other file is one rule."""
