"""One module for each simulator. Each has `run(task) -> Trace`, and gets its own process."""
