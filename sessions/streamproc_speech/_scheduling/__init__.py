"""How a worker shares its decoder rows, its threads and its time among streams."""
