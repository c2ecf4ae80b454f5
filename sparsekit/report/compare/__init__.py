"""`compare`: two models' measured speed, and how far their outputs differ."""
