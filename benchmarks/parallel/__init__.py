"""Time, memory and traffic on several ranks."""
