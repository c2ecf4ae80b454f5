"""Run PyTorch Geometric's message passing as sparse products. It is never imported from here."""
