"""The parts that models are built from, and the two kinds of model that the batched engine runs."""
