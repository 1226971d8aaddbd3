"""Jobs and results that outlast the process: stores, checkpoints and dead-letter files."""
