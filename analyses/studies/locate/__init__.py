"""Where does a method hide the answers? By weights, by activations and by tokens."""
