models:
  - model: THUDM/cogagent-9b-20241220
    name: cogagent
    options:
      image_positions: consecutive # or shared: see docs/models.md
