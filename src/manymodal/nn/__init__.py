"""Decoder parts and encoders, written against the kernels' interface."""
