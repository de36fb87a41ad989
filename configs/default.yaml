# What `make run` serves. Every flag of `manymodal serve` is a key here: see docs/configuration.md.
models:
  - model: HuggingFaceTB/SmolLM2-360M-Instruct
    preload: true
  - model: HuggingFaceTB/SmolVLM-256M-Instruct
    preload: true
