"""Write files safely, hash what they depend on, and keep secrets out of them."""
