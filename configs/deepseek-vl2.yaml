models:
  - model: deepseek-ai/deepseek-vl2-tiny
    name: deepseek-vl2
    sampling:
      temperature: 0 # boxes should not be left to chance
      max_tokens: 512
