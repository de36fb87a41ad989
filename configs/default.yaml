# What `make run` serves. Every flag of `manymodal serve` is a key here: see docs/configuration.md.
models:
  - model: HuggingFaceTB/SmolLM2-360M-Instruct
    aliases: [smol]
    preload: true
    sampling: {temperature: 0.2} # at 1, models this small ramble
  - model: HuggingFaceTB/SmolVLM-256M-Instruct
    aliases: [vision]
    preload: true
    sampling: {temperature: 0.2}
  # These three are downloaded and loaded at their first request.
  - model: openai/whisper-tiny
    aliases: [whisper]
  - model: sentence-transformers/all-MiniLM-L6-v2
    aliases: [embed]
  - model: cross-encoder/ms-marco-MiniLM-L6-v2
    aliases: [rerank]
