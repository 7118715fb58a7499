"""The probes of one rank. They know an engine only through `Host`."""
