# What `make run` serves. Every flag of `manymodal serve` is a key here: see docs/configuration.md.
models:
  - HuggingFaceTB/SmolLM2-360M-Instruct
  - HuggingFaceTB/SmolVLM-256M-Instruct
