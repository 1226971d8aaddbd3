"""The flight recorder: a file for each pool that outlives its process, and the ways to read it."""
