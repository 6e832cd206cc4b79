"""`memferry bench transfers`: uploads and downloads, alone and beside other work."""
