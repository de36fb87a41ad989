"""Works out a model's syntax, and what its template takes, by rendering sample conversations at load."""
