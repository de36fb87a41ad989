# Every generation of Qwen's text models. Only those that are asked for are downloaded.
max_loaded_models: 1
models:
  - qwen1=Qwen/Qwen-1_8B-Chat
  - qwen2=Qwen/Qwen2-1.5B-Instruct
  - qwen2-moe=Qwen/Qwen1.5-MoE-A2.7B-Chat
  - qwen2.5=Qwen/Qwen2.5-1.5B-Instruct
  - qwen3=Qwen/Qwen3-1.7B
