"""Before anything runs: from options to cases, their files and their workloads."""
