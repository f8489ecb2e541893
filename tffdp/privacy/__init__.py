"""Plans, their ε and their calibration. Nothing here imports TensorFlow."""
