"""tffdp against its peers, and at scale. `python benchmarks/run.py --help` says how."""
