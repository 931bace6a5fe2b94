"""The learner, the only loop, checkpoints and logs."""
