"""Knowledge holes: benign questions that a model answered well before unlearning, and answers badly after."""
