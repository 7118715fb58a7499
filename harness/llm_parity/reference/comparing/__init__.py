"""What an engine did, beside what the truth and the twin do."""
