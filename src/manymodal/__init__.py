"""An OpenAI-compatible server for text, vision and audio models.

Its public surface is the command line, HTTP, and `manymodal.plugin`.
"""
