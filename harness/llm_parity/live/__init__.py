"""`check_live`: a trainer's model in memory, against its running engine."""
