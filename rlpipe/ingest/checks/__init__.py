"""What is checked in a log, and which of its rows become transitions."""
