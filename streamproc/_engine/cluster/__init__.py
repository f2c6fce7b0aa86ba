"""How gateways with one store agree on who has each stream. No I/O: store calls go to a `CallQueue`."""
