"""What the client knows of a stack: its inventory, Pulumi's state, and this machine's copies."""
