"""What lets a pool stand in for `ThreadPoolExecutor` in code that was written for that."""
