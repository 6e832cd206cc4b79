"""How each library's arrays are read and made."""
