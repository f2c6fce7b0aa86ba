"""How workers, links and the gateway scale."""
