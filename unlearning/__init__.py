"""Make models to study: teach facts, then unlearn them."""
