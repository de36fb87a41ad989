models:
  - model: Qwen/Qwen2-Audio-7B-Instruct
    name: qwen2-audio
