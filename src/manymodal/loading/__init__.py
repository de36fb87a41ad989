"""From a model's entry to its running engine: finding, sizing, placing and reading it."""
