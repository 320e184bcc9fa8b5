"""How a dataset makes a sample from its columns, and where those get their pixels."""
