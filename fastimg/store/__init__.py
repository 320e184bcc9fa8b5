"""Reading a store: mapped arrays, columns and views."""
