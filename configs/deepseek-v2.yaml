models:
  - model: deepseek-ai/DeepSeek-V2-Lite-Chat
    name: deepseek-v2
    max_model_len: 32768 # the cache always has room for one whole context, and the model's own is 163,840
