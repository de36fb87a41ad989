"""Reads how a file is framed, to find where its content really ends.

Decoders believe a header's sizes, and play a cut-off file as far as it goes. Either would lose a part without a word.
"""
