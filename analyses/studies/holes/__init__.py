"""Knowledge holes: benign questions that unlearning broke."""
