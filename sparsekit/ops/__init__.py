"""A planned weight, and the products with it that torch can call and differentiate."""
