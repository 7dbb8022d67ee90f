"""Why does each prompt leak? Find the gate that withholds answers, test it, and give each leak and hole a cause."""
