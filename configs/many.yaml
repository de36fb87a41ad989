# Several models behind one port. Each loads at its first request, and makes way when another needs the room.
memory_budget: 16GiB
idle_timeout: 30m
models:
  - model: Qwen/Qwen3-0.6B
    name: quick
    aliases: [gpt-4o-mini] # for clients that cannot be told another name
    pinned: true
  - model: Qwen/Qwen2.5-3B-Instruct
    name: writer
    engine: batched
    dtype: bfloat16
    quantization: bnb-8bit
    max_model_len: 16384
    sampling:
      temperature: 0.9
      max_tokens: 2048
  - model: Qwen/Qwen2-VL-2B-Instruct
    name: eyes
    idle_timeout: 5m
