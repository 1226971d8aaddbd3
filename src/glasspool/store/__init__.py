"""Jobs that outlive their process."""
