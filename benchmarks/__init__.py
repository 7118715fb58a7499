"""The measurements that docs/benchmarks.md quotes."""
