"""How an uploaded file is stored, decoded and sent to the handler."""
