"""Text for people: numbers, records and findings in plain words."""
