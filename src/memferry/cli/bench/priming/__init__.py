"""`memferry bench priming`: does filling the driver's pool at start-up pay?"""
