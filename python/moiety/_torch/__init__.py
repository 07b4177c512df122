"""The operators `torch.ops.moiety.*`, and the way to them. Calls that nothing records never come here."""
