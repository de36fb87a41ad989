"""Tool calls in each syntax that models write: how they are shown, read and enforced."""
