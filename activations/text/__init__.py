"""From texts to tokens and back: templates, dialogues, thoughts and spans."""
