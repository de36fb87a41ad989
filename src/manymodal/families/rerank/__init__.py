"""Models that read a query and a document together, and give the pair one score."""
