"""Training: one loop, and two engines that turn a cohort into the next state."""

import os

# Read when TensorFlow and gRPC load, which in this kit happens only below this package.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
