"""The store of a single server: a state folder, or a database that ends with the server."""
