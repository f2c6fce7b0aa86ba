"""How a server meets more load than one worker, or the whole machine, can serve."""
