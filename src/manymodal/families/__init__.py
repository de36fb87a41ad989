"""One module for each family of models. Families deal in text and media."""
