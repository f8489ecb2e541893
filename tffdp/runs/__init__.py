"""Run folders: writing and reading them. Nothing here imports TensorFlow."""
