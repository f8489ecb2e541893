"""Importing TensorFlow Federated on today's Python, and running its worker."""
