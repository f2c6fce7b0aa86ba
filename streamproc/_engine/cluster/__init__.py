"""How gateways with one store agree on who has each stream. No I/O: the store is called through a calls."""
