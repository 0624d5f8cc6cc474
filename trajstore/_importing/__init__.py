"""Other formats as episodes. A format only reads; writing, streaming and errors are shared."""
