"""`run`: a model's results on image files, in those images' own pixels."""
