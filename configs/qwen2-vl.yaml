models:
  - model: Qwen/Qwen2-VL-2B-Instruct
    name: qwen2-vl
    options:
      max_pixels: 1003520 # 1,280 tokens a picture
