"""What users run on models."""
