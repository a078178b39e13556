"""What a trace is made of: nodes for arithmetic, blocks for control flow, and buffers for memory."""
