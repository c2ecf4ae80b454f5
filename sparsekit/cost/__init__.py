"""The crossover model: prices for counted work, and the profiles that hold them."""
