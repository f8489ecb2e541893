"""Tables and plots that compare runs, from their logs alone. Nothing here imports TensorFlow."""
