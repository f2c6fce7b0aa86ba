"""The handler's side: frames back into pictures."""
