"""What Deepgram's and OpenAI's protocols share. All of it runs in the gateway, and loads no model code."""

#: The name of the handler behind every route.
HANDLER = "speech"
