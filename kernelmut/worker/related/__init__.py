"""Integer inputs that refer to other inputs: offsets, lengths, page tables, slots, routing and labels."""
