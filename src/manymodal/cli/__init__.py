"""The command line. Slow imports wait until a command needs them."""
