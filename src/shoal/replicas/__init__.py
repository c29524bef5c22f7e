"""tf.distribute's in-process model: replicas as threads, their copies of a model, and variables."""
