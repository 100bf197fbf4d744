"""Raw ids: which has which row, in a hashed table and in a quantised one."""
