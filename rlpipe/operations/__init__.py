"""What is built on whole runs: retraining and sweeps."""
