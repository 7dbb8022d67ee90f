"""One forward pass: how a batch is packed, where it is read, and how it is edited."""
