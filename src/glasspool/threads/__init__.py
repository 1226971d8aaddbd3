"""Threads that any layer may use: the timer, callback threads and an interruptible sleep."""
