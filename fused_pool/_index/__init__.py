"""The index of a hashed or quantised table, which says which raw id has which row."""
