"""K-Bench's protocol: a ReAct agent, its tools, and the channels through which a secret can leave it."""
