"""Dead letters in a file of JSON lines, and their replay. docs/dead-letters.md has the format.

`writer` appends, `replay` runs the jobs, and `edit` takes their records out. `record` is the
format, and `disk` the locking.
"""
